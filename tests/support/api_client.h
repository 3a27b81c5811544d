/* A client of the test server, which reads every API's replies, streamed or whole, into one shape.
 * In the bodies that it takes, ' stands for ". */
#ifndef RORQUAL_TESTS_API_CLIENT_H
#define RORQUAL_TESTS_API_CLIENT_H

#include "support/test_server.h"

typedef enum { API_CHAT, API_RESPONSES, API_MESSAGES, API_COMPLETIONS, API_COUNT } api;

extern const char *const api_paths[API_COUNT];

/* One request on its own connection. */
typedef struct {
    int socket;
    buffer received;
} exchange;

exchange exchange_open(void);
void exchange_send(const exchange *x, span bytes);

/* `line` is the method and the path; each of the `headers` ends with \r\n. */
exchange exchange_start(const char *line, const char *headers, const char *body);

/* Waits for more bytes, and returns false at the end. */
bool exchange_read(exchange *x);

/* Reads until the text has come this many times. */
void exchange_await(exchange *x, const char *text, int n_times);
void exchange_hang_up(exchange *x);

typedef struct {
    int status;
    const char *headers, *body;
    json_object *json; /* the body, or for a stream a list of its events */
    const char *reasoning, *answer;
    const char *calls;      /* each as name{arguments} */
    const char *call_id;    /* of the first */
    const char *ending;     /* as Chat Completions names it */
    const char *detail;     /* finish_detail */
    const char *error_text; /* of an error's body or event */
    int n_prompt, n_cached, n_generated;
} outcome;

/* Reads to the end. The outcome lasts until the program ends. */
outcome exchange_finish(exchange *x, api which);

/* These two take the body as a printf() format. */
exchange start_post(api which, const char *format, ...) __attribute__((format(printf, 2, 3)));
#define post(which, ...) finish_post(start_post(which, __VA_ARGS__), which)
outcome finish_post(exchange x, api which);

outcome fetch(const char *line, const char *headers, const char *body);

/* Members of a body for each API: a greeting, the tools "cat" and "dog", and a limit's name. */
extern const char *const api_hello[API_COUNT], *const api_tools[API_COUNT],
                                                   *const api_limit[API_COUNT];

/* By JSON pointer; NULL, "" and 0 if absent. */
json_object *json_at(json_object *root, const char *pointer);
const char *text_at(json_object *root, const char *pointer);
int int_at(json_object *root, const char *pointer);

/* From /metrics, without the prefix. */
double metric(const char *name);
void await_metric(const char *name, double wanted);

#endif
