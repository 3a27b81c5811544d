/* Runs a model's drafter as the scheduler would, and judges what it gave against a reference. A
 * fault in a drafter changes no reply, so nothing else can find one. */
#ifndef RORQUAL_TESTS_DRAFT_ROUNDS_H
#define RORQUAL_TESTS_DRAFT_ROUNDS_H

#include "support/engines.h"
#include "support/reference_math.h"

enum { STORIES = 3, ROUNDS = 6, ROUND_DRAFTS = 5, STORY_TOKENS = 300, STORY_LAYERS = 8 };

typedef struct {
    int length; /* of the sequence; the story's token there had not been run */
    int32_t tokens[ROUND_DRAFTS];
    vec logits[ROUND_DRAFTS];
    double confidences[ROUND_DRAFTS];
} draft_round;

/* One sequence: a prompt, and rounds that each draft, verify wrong and right rows, and roll back.
 */
typedef struct {
    int32_t tokens[STORY_TOKENS];
    int n_tokens;
    vec states[STORY_TOKENS][STORY_LAYERS]; /* after each layer, on the exact path, undrafted */
    draft_round rounds[ROUNDS];
} story;

/* Sets each round's logits, and its confidences if the drafter has them. The rounds' tokens are
 * given, so that a near tie cannot part the two sides. */
typedef void draft_reference(const model *m, const story *s, int fault, draft_round *rounds);

typedef struct {
    synth_options model;
    const char *backend; /* NULL for the CPU's exact path */
    draft_reference *reference;
    const char *const
        *faults; /* that the reference can be told to make, from number 1; then NULL */
} drafter_check;

/* The drafter must agree with the reference and, on the exact path, with none of its faults. */
void check_drafter(drafter_check check);

#endif
