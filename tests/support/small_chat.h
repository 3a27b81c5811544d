/* A chat format on a small vocabulary, with no model. Token b is the byte b, and longer
 * tokens straddle the edges of tags, strings and characters as the real ones do. */
#ifndef RORQUAL_TESTS_SMALL_CHAT_H
#define RORQUAL_TESTS_SMALL_CHAT_H

#include "chat/reply.h"

/* DeepSeek's format is used until this says otherwise. */
void small_chat_use_glm(bool on);

/* Made on first use. */
const chat_template *small_chat(void);
const token_index *small_chat_index(void);

/* JSON in which ' stands for ". */
json_object *quoted_json(const char *text);

/* Options with the tools "cat", "cat2", "closed" and "typed", which are not strict, and "strict"
 * and "unions", which are. */
reply_options small_chat_tools(void);

/* Each call as name{arguments}. */
void describe_calls(const reply_options *options, const reply *r, buffer *out);

bool mask_allows(const uint32_t *mask, int32_t token);

#endif
