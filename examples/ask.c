/* Answers one question. With rorqual installed:
 *
 *     cc ask.c $(pkg-config --cflags --libs rorqual) -o ask
 *     ./ask demo "Hello"
 */
#include <rorqual.h>

#include <stdio.h>
#include <string.h>

static bool print(void *user, const rorqual_event *event)
{
    (void)user;
    if (event->kind == RORQUAL_ANSWER)
        fwrite(event->text, 1, event->text_bytes, stdout);
    return fflush(stdout) == 0;
}

int main(int argc, char **argv)
{
    if (argc != 3) {
        fprintf(stderr, "usage: %s MODEL QUESTION\n", argv[0]);
        return 2;
    }
    rorqual_error error;
    rorqual_options options = {.size = sizeof options, .model_path = argv[1]};
    rorqual_request request = {.size = sizeof request, .max_tokens = 256, .callback = print};
    rorqual *model = rorqual_open(&options, &error);
    rorqual_chat *chat = model ? rorqual_chat_open(model, &error) : NULL;
    bool ok = chat && rorqual_chat_ask(chat, argv[2], strlen(argv[2]), &request, &error);
    if (ok)
        putchar('\n');
    else
        fprintf(stderr, "%s\n", error.message);
    rorqual_chat_close(chat);
    rorqual_close(model);
    return ok ? 0 : 1;
}
