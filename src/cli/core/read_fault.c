#include "cli/core/read_fault.h"

#include <signal.h>
#include <unistd.h>

static void on_bus_error(int number, siginfo_t *details, void *unused)
{
    static const char message[] =
        "rorqual: the model file was cut short or cannot be read; restore it and start again\n";
    (void)unused;
    if (details->si_code == BUS_ADRERR && write(STDERR_FILENO, message, sizeof message - 1) > 0)
        _exit(1);
    signal(number, SIG_DFL);
    raise(number);
}

void read_fault_catch(void)
{
    sigaction(SIGBUS, &(struct sigaction){.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO},
              NULL);
}
