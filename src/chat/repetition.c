#include "chat/repetition.h"

#include "base/util.h"

#include <string.h>

bool repetition_add(repetition_guard *guard, int32_t token, int min_tokens)
{
    int n_cycles = 0;
    for (int i = 0; i < guard->n_recent; i++) {
        int period = i + 1;
        guard->run[i] = guard->recent[i] == token ? guard->run[i] + 1 : 0;
        n_cycles += guard->run[i] + period >= MAX_OF(min_tokens, REPETITION_MIN_ROUNDS * period);
    }
    guard->n_recent = MIN_OF(guard->n_recent + 1, REPETITION_MAX_PERIOD);
    memmove(guard->recent + 1, guard->recent, (guard->n_recent - 1) * sizeof token);
    guard->recent[0] = token;
    return n_cycles > 0;
}
