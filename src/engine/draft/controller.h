/* Decides, before each decode step, for which requests the model's drafter runs and how many drafts
 * each verifies: whatever promises the most tokens a second in all. docs/drafting.md explains it.
 * It only calculates, and uses no device and no clock. */
#ifndef RORQUAL_ENGINE_DRAFT_CONTROLLER_H
#define RORQUAL_ENGINE_DRAFT_CONTROLLER_H

#include "engine/draft/drafter.h"
#include "engine/draft/step_times.h"

enum { BY_LOOKUP, BY_MODEL, N_DRAFTERS };
enum { CONFIDENCE_GRADES = 10 };

/* How guesses fared. The older they are, the less they count. */
typedef struct {
    float n_guesses, n_right;
    float n_expected; /* to be right */
} tally;

/* One request's part. It starts zeroed. */
typedef struct {
    bool started;
    tally tallies[N_DRAFTERS];
    proposal proposals[N_DRAFTERS];

    /* Set by the caller before each step. */
    int most_drafts;
    bool has_room_for_pass;

    bool wants_pass; /* from controller_plan_passes() */
    int n_drafts;    /* from controller_choose() */
    int32_t drafts[MOST_DRAFTS];
} draft_record;

typedef struct {
    step_times times;
    int reach, tokens_a_pass; /* of the model's drafter; 0 without one */
    int fixed_drafts;         /* if set, each request verifies this many whether or not it pays */
    tally by_grade[N_DRAFTERS][CONFIDENCE_GRADES]; /* of all requests */
    tally latest[N_DRAFTERS];                      /* of one, for the next to start from */
} controller;

/* Tells of a token that the request's text has gained. Proposals are judged by these, whether or
 * not they were verified, and what is left of them moves up. */
void controller_observe(controller *c, draft_record *r, int32_t token);

/* With the lookup's proposals made. Returns how many tokens to ask of the model's drafter. */
int controller_plan_passes(const controller *c, draft_record *const *records, int n_records);

/* With all proposals made, the model's in `pass_seconds`. */
void controller_choose(const controller *c, draft_record *const *records, int n_records,
                       double pass_seconds);

#endif
