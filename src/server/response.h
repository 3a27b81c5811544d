/* Turns a growing reply into an API's bytes. A reply is a row of parts: its reasoning if it began
 * with any, its answer if that is not empty, and its calls. Streams and whole replies are written
 * from the same parts, so they agree. */
#ifndef RORQUAL_SERVER_RESPONSE_H
#define RORQUAL_SERVER_RESPONSE_H

#include "server/request.h"

typedef enum { PART_NONE, PART_REASONING, PART_ANSWER, PART_CALL } part_kind;

typedef struct {
    part_kind kind;
    int index;  /* among the parts */
    span text;  /* so far; of a call, its arguments */
    int number; /* among the calls */
    const tool_label *tool;
    char call_id[48];
} part;

typedef enum {
    ENDED_TURN,
    ENDED_CALLS,
    ENDED_STOP_STRING,
    ENDED_LIMIT,
    ENDED_REPETITION,
    ENDED_COUNT,
} reply_ending;

/* The log-probabilities of one part's tokens. */
typedef struct {
    sampled_token *items;
    size_t count, capacity, n_sent;
    int n_sent_characters;
    bool failed;
} logprob_list;

/* In tokens; `n_done` includes the cached. */
typedef struct {
    int n_done, n_cached, n_total;
    bool is_news;
} prompt_progress;

typedef struct response response;

typedef struct {
    const char *path, *count_path; /* the second may be NULL */
    const char *count_start;       /* of its answer, up to the number */
    const char *call_prefix;
    request_reader *read;
    void (*write_error)(response *r, int status, const error *err);
    void (*write_whole)(response *r);

    /* A stream. The two for parts may be NULL. */
    void (*start)(response *r);
    void (*open_part)(response *r, const part *p);
    void (*add_text)(response *r, const part *p, span text);
    void (*close_part)(response *r, const part *p);
    void (*finish)(response *r);
    /* A real event, since some clients take no comment as a sign of life. `p` is the open part. */
    void (*heartbeat)(response *r, const part *p);
    void (*fail)(response *r, int status, const error *err);
} dialect;

extern const dialect chat_completions_dialect, completions_dialect, responses_dialect,
    messages_dialect;

struct response {
    const dialect *dialect;
    const api_request *request;
    char id[25];
    int64_t created;
    buffer out; /* written and not yet sent */

    reply reply;
    logprob_list logprobs[PART_CALL]; /* by part_kind */
    prompt_progress progress;
    request_result result; /* once it has ended */

    int n_parts, n_events; /* begun; written */
    size_t n_sent_bytes;   /* of the open part */
};

void response_start(response *r, const dialect *d, const api_request *request);
void response_free(response *r);

/* Writes what `reply` has gained as a stream's events, and with `last` the closing ones. */
void response_update(response *r, bool last);
void response_heartbeat(response *r);

/* Its kind is PART_NONE past the last. */
part response_part(const response *r, int index);
reply_ending response_ending(const response *r);

/* Appends JSON. In the template ' stands for ", and these take an argument each:
 * %s a string or NULL, %t a span as a string, %r a span as it is, %j a json_object,
 * %d an int, %l an int64_t, %f a double. */
void put(response *r, const char *template, ...);

/* Members that every API's last message gets, each after a comma: the times, and "finish_detail"
 * if the API's own reason does not tell all. */
void put_extras(response *r);

/* The raw text of a call whose tool takes text, as a string. */
void put_text_input(response *r, const part *p);

int status_of(const error *err);

#endif
