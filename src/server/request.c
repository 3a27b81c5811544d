#include "server/request.h"

#include "base/util.h"

#include <limits.h>
#include <stdlib.h>
#include <sys/random.h>

enum {
    /* The limits of DeepSeek's own API, for a request that names none. */
    CHAT_TOKENS = 8192,
    THINKING_TOKENS = 65536,
    MAX_EFFORT_TOKENS = 131072,
    /* Reasoning leaves a quarter of the limit to the answer, up to this. */
    MAX_ANSWER_RESERVE = 8192,
    MIN_ANSWER_RESERVE = 64, /* less is no use, so a small limit reserves none */
};

bool request_keep(api_request *r, buffer *text, span *out, error *err)
{
    span bytes = buffer_span(text);
    json_object *copy =
        text->failed ? NULL : json_object_new_string_len(bytes.data, (int)bytes.size);
    buffer_free(text);
    if (!copy || json_object_array_add(r->kept, copy) != 0) {
        json_object_put(copy);
        return error_no_memory(err);
    }
    *out = json_text(copy);
    return true;
}

bool request_read_thinking(api_request *r, json_object *holder, const char *effort_key, error *err)
{
    static const char *const words[] = {"none",  "minimal", "low",   "medium", "high",
                                        "xhigh", "max",     "ultra", NULL};
    static const chat_effort efforts[] = {EFFORT_LOW,  EFFORT_LOW,  EFFORT_LOW, EFFORT_HIGH,
                                          EFFORT_HIGH, EFFORT_HIGH, EFFORT_MAX, EFFORT_MAX};
    static const char *const modes[] = {"disabled", "enabled", "adaptive", NULL};
    conversation *c = &r->conversation;
    json_object *thinking, *template;
    int effort = -1, mode = -1;
    if (!field_choice(holder, effort_key, words, &effort, err) ||
        !json_typed_member(r->body, "thinking", json_type_object, &thinking, err) ||
        !json_typed_member(r->body, "chat_template_kwargs", json_type_object, &template, err))
        return false;
    if (!field_choice(thinking, "type", modes, &mode, err) ||
        !field_int(thinking, "budget_tokens", 1, INT_MAX, &r->reply.thinking_budget, err))
        return error_set(err, ERR_INPUT, "thinking: %s", err->message);
    if (effort >= 0) {
        c->thinking = effort > 0;
        c->effort = efforts[effort];
    }
    if (mode >= 0)
        c->thinking = mode > 0;
    bool clear = true;
    bool ok = field_bool(template, "thinking", &c->thinking, err) &&
              field_bool(template, "enable_thinking", &c->thinking, err) &&
              field_bool(thinking, "clear_thinking", &clear, err) &&
              field_bool(template, "clear_thinking", &clear, err);
    c->keep_reasoning = !clear;
    return ok;
}

bool request_read_stops(api_request *r, const char *key, error *err)
{
    json_object *stops = json_member(r->body, key);
    bool is_list = json_object_is_type(stops, json_type_array);
    size_t count = is_list ? json_object_array_length(stops) : stops != NULL;
    bool ok = count <= REPLY_MAX_STOPS;
    for (size_t i = 0; ok && i < count; i++) {
        r->stops[i] = json_text(is_list ? json_object_array_get_idx(stops, i) : stops);
        ok = r->stops[i].size > 0 && r->stops[i].size <= REPLY_MAX_STOP_BYTES;
    }
    r->reply.stops = r->stops;
    r->reply.n_stops = count;
    return ok || error_set(err, ERR_INPUT, "\"%s\" takes up to %d strings of 1 to %d bytes", key,
                           REPLY_MAX_STOPS, REPLY_MAX_STOP_BYTES);
}

bool request_read_format(api_request *r, json_object *format, json_object *holder, error *err)
{
    static const char *const types[] = {"text", "json_object", "json_schema", NULL};
    json_object *schema;
    int type = -1;
    if (!format)
        return true;
    if (!field_choice(format, "type", types, &type, err) ||
        !json_typed_member(holder, "schema", json_type_object, &schema, err))
        return error_set(err, ERR_INPUT, "the output format's %s", err->message);
    if (type < 0 || (type == 2 && !schema))
        return error_set(err, ERR_INPUT, "the output format's \"%s\" is missing",
                         type < 0 ? "type" : "schema");
    r->reply.grammar.json = type > 0;
    r->conversation.json_only = type == 1;
    if (type == 2)
        r->reply.grammar.schema = r->conversation.schema = json_object_get(schema);
    return true;
}

bool request_tool_name(api_request *r, span space, span name, span *out, error *err)
{
    *out = name;
    if (space.size == 0)
        return true;
    buffer joined = {0};
    buffer_add(&joined, space.data, space.size);
    buffer_add_string(&joined, "__");
    buffer_add(&joined, name.data, name.size);
    return request_keep(r, &joined, out, err);
}

/* Chat Completions nests the name one level deeper than Responses does. */
static bool read_chosen_name(api_request *r, json_object *choice, span *out, error *err)
{
    json_object *inner =
        json_member(choice, field_is(choice, "type", "custom") ? "custom" : "function");
    span space = {0};
    return field_needed_text(inner ? inner : choice, "name", out, err) &&
           field_text(choice, "namespace", &space, err) &&
           request_tool_name(r, space, *out, out, err);
}

static bool allow_tool(void *context, json_object *choice, error *err)
{
    api_request *r = context;
    span name = {0};
    if (!read_chosen_name(r, choice, &name, err))
        return false;
    for (size_t i = 0; i < r->reply.grammar.n_tools; i++) {
        if (span_equal(r->tools[i].name, name)) {
            r->tools[i].barred = false;
            return true;
        }
    }
    return error_set(err, ERR_INPUT, "it is not in tools");
}

static bool read_choice_object(api_request *r, json_object *choice, error *err)
{
    static const char *const types[] = {"function", "custom", "allowed_tools", NULL};
    static const char *const modes[] = {"auto", "required", NULL};
    grammar_options *g = &r->reply.grammar;
    int type = 0, mode = 0;
    if (!field_choice(choice, "type", types, &type, err))
        return false;
    g->choice = TOOLS_NAMED;
    if (type < 2)
        return read_chosen_name(r, choice, &g->named_tool, err);
    if (json_member(choice, "allowed_tools"))
        choice = json_member(choice, "allowed_tools");
    for (size_t i = 0; i < g->n_tools; i++)
        r->tools[i].barred = true;
    bool ok = field_choice(choice, "mode", modes, &mode, err) &&
              field_each(choice, "tools", allow_tool, r, err);
    g->choice = mode ? TOOLS_REQUIRED : TOOLS_AUTO;
    return ok;
}

bool request_read_tool_choice(api_request *r, error *err)
{
    static const char *const words[] = {
        [TOOLS_AUTO] = "auto", [TOOLS_NONE] = "none", [TOOLS_REQUIRED] = "required", NULL};
    json_object *choice = json_member(r->body, "tool_choice");
    bool parallel = true;
    int word = TOOLS_AUTO;
    if (!field_bool(r->body, "parallel_tool_calls", &parallel, err))
        return false;
    r->reply.grammar.single_call = !parallel;
    if (json_object_is_type(choice, json_type_object))
        return read_choice_object(r, choice, err) ||
               error_set(err, err->code, "tool_choice: %s", err->message);
    bool ok = field_choice(r->body, "tool_choice", words, &word, err);
    r->reply.grammar.choice = word;
    return ok;
}

/* Takes over `member`. */
static bool set_member(json_object *object, const char *key, json_object *member)
{
    if (object && member && json_object_object_add(object, key, member) == 0)
        return true;
    json_object_put(member);
    return false;
}

static bool describe_tool(api_request *r, span name, span description, json_object *parameters,
                          error *err)
{
    json_object *f = json_object_new_object();
    if (set_member(f, "name", json_object_new_string_len(name.data, (int)name.size)) &&
        set_member(f, "description",
                   json_object_new_string_len(description.data, (int)description.size)) &&
        set_member(f, "parameters", json_object_get(parameters)))
        return conversation_add_tool(&r->conversation, f, err);
    json_object_put(f);
    return error_no_memory(err);
}

bool request_add_tool(api_request *r, json_object *tool, const char *schema_key, span space,
                      error *err)
{
    static const char no_input[] = "{\"type\": \"object\", \"properties\": {}}";
    static const char text_input[] =
        "{\"type\": \"object\", \"properties\": {\"input\": {\"type\": \"string\"}}, "
        "\"required\": [\"input\"], \"additionalProperties\": false}";
    size_t index = r->reply.grammar.n_tools;
    if (index == GRAMMAR_MAX_TOOLS)
        return error_set(err, ERR_INPUT, "there are more than %d tools", GRAMMAR_MAX_TOOLS);
    if (!array_reserve(&r->tools, &r->tools_capacity, index + 1, sizeof *r->tools) ||
        !array_reserve(&r->labels, &r->labels_capacity, index + 1, sizeof *r->labels))
        return error_no_memory(err);
    grammar_tool *t = &r->tools[index];
    tool_label *label = &r->labels[index];
    *t = (grammar_tool){.strict = !schema_key};
    *label = (tool_label){.space = space, .takes_text = !schema_key};
    span description = span_of("");
    if (!field_needed_text(tool, "name", &label->name, err) ||
        !request_tool_name(r, space, label->name, &t->name, err) ||
        !field_text(tool, "description", &description, err) ||
        (schema_key &&
         (!field_bool(tool, "strict", &t->strict, err) ||
          !json_typed_member(tool, schema_key, json_type_object, &t->parameters, err))))
        return false;

    json_object *implied = NULL;
    if (!t->parameters && !json_parse(span_of(schema_key ? no_input : text_input), &implied, err))
        return false;
    if (implied && json_object_array_add(r->kept, implied) != 0) {
        json_object_put(implied);
        return error_no_memory(err);
    }
    if (implied)
        t->parameters = implied;
    /* Only Chat Completions has the function as an object of its own, with no "type". */
    bool as_given = r->model->chat->format->shows_tools_as_given && !json_member(tool, "type") &&
                    space.size == 0 && schema_key && strcmp(schema_key, "parameters") == 0;
    bool ok = as_given ? conversation_add_tool(&r->conversation, json_object_get(tool), err)
                       : describe_tool(r, t->name, description, t->parameters, err);
    r->reply.grammar.tools = r->tools;
    r->reply.grammar.n_tools += ok;
    return ok;
}

bool request_read_role(json_object *message, chat_role *out, error *err)
{
    static const char *const roles[] = {
        [ROLE_SYSTEM] = "system", [ROLE_USER] = "user", [ROLE_ASSISTANT] = "assistant",
        [ROLE_TOOL] = "tool",     "developer",          NULL};
    int role = -1;
    if (!field_choice(message, "role", roles, &role, err))
        return false;
    *out = role > ROLE_TOOL ? ROLE_SYSTEM : (chat_role)role;
    return role >= 0 || error_set(err, ERR_INPUT, "\"role\" is missing");
}

static bool add_gathered(api_request *r, chat_role role, span call_id, error *err)
{
    if (r->conversation.n_messages == REQUEST_MAX_MESSAGES)
        return error_set(err, ERR_INPUT, "there are more than %d messages", REQUEST_MAX_MESSAGES);
    if (r->content.text.failed || r->reasoning.text.failed)
        return error_no_memory(err);
    chat_message message = {.role = role,
                            .content = buffer_span(&r->content.text),
                            .call_id = call_id,
                            .reasoning = buffer_span(&r->reasoning.text),
                            .calls = r->calls,
                            .n_calls = r->n_calls};
    bool ok = conversation_add(&r->conversation, &message, err);
    buffer_clear(&r->content.text);
    buffer_clear(&r->reasoning.text);
    r->n_calls = 0;
    r->in_assistant_turn = false;
    return ok;
}

bool request_end_turn(api_request *r, error *err)
{
    return !r->in_assistant_turn || add_gathered(r, ROLE_ASSISTANT, span_of(""), err);
}

bool request_add_message(api_request *r, chat_role role, json_object *holder, const char *key,
                         span call_id, error *err)
{
    return request_end_turn(r, err) && field_content(holder, key, &r->content, err) &&
           add_gathered(r, role, call_id, err);
}

bool request_add_call(api_request *r, chat_call call, error *err)
{
    if (!array_reserve(&r->calls, &r->calls_capacity, r->n_calls + 1, sizeof call))
        return error_no_memory(err);
    r->calls[r->n_calls++] = call;
    r->in_assistant_turn = true;
    return true;
}

bool request_text_arguments(api_request *r, json_object *holder, span *out, error *err)
{
    if (!field_needed_text(holder, "input", out, err))
        return false;
    buffer arguments = {0};
    buffer_add_string(&arguments, "{\"input\": ");
    json_dump_string(*out, &arguments);
    buffer_add_string(&arguments, "}");
    return request_keep(r, &arguments, out, err);
}

static bool read_biases(api_request *r, error *err)
{
    json_object *biases;
    if (!json_typed_member(r->body, "logit_bias", json_type_object, &biases, err))
        return false;
    if (!biases)
        return true;
    int count = json_object_object_length(biases);
    if (count > SAMPLER_MAX_BIASES)
        return error_set(err, ERR_INPUT, "\"logit_bias\" takes up to %d tokens",
                         SAMPLER_MAX_BIASES);
    r->sampling.biases = r->biases = calloc(count + 1, sizeof *r->biases);
    if (!r->biases)
        return error_no_memory(err);
    json_object_object_foreach(biases, key, member)
    {
        char *end;
        long token = strtol(key, &end, 10);
        token_bias *bias = &r->biases[r->sampling.n_biases++];
        if (!member || end == key || *end || token < 0 ||
            token >= tokenizer_size(r->model->chat->tokenizer) ||
            !field_real(biases, key, -100, 100, &bias->bias, err))
            return error_set(err, ERR_INPUT, "\"logit_bias\" maps token ids to -100 to 100");
        bias->token = (int32_t)token;
    }
    return true;
}

/* What any of the APIs may set, whether or not its own specification has it. */
static bool read_sampling(api_request *r, error *err)
{
    json_object *body = r->body, *seed;
    sampler_options *s = &r->sampling;
    bool guard = !r->model->defaults.allow_loops;
    s->temperature = r->model->defaults.temperature;
    const chat_format *format = r->model->chat->format;
    s->top_p = r->conversation.thinking && r->conversation.tools ? format->top_p_for_agents
                                                                 : format->top_p;
    if (!field_real(body, "temperature", 0, 100, &s->temperature, err) ||
        !field_real(body, "top_p", 0, 1, &s->top_p, err) ||
        !field_int(body, "top_k", -1, INT_MAX, &s->top_k, err) ||
        !field_real(body, "min_p", 0, 1, &s->min_p, err) ||
        !field_real(body, "presence_penalty", -2, 2, &s->presence_penalty, err) ||
        !field_real(body, "frequency_penalty", -2, 2, &s->frequency_penalty, err) ||
        !field_real(body, "repetition_penalty", 0, 10, &s->repetition_penalty, err) ||
        !field_bool(body, "repetition_guard", &guard, err) ||
        !json_typed_member(body, "seed", json_type_int, &seed, err) || !read_biases(r, err))
        return false;
    r->reply.allow_loops = !guard;
    s->top_k = s->top_p == 0 ? 1 : MAX_OF(s->top_k, 0); /* to the sampler, 0 is off */
    if (!seed)
        return getentropy(&s->seed, sizeof s->seed) == 0 ||
               error_set(err, ERR_IO, "the system gives no random numbers; set \"seed\"");
    if (json_object_get_int64(seed) < 0)
        s->seed = (uint64_t)json_object_get_int64(seed);
    else
        s->seed = json_object_get_uint64(seed);
    return true;
}

static bool render(api_request *r, error *err)
{
    conversation *c = &r->conversation;
    if (!request_end_turn(r, err))
        return false;
    if (c->n_messages == 0)
        return error_set(err, ERR_INPUT, "the request has no messages");
    const chat_message *last = &c->messages[c->n_messages - 1];
    c->continue_last = last->role == ROLE_ASSISTANT && last->n_calls == 0;
    if (c->continue_last && r->reply.grammar.json && last->content.size > 0)
        return error_set(err, ERR_INPUT,
                         "a JSON output format cannot continue an assistant message");

    json_object *tools = c->tools;
    if (r->reply.grammar.choice == TOOLS_NONE) /* a model that is shown tools calls them */
        c->tools = NULL;
    bool ok = replay_restore(r->model->replays, c, err) &&
              chat_render(r->model->chat, c, &r->prompt, err);
    c->tools = tools;
    return ok;
}

/* Clients ask for the same large limit on every turn, so it is cut to the room left. */
static bool set_limits(api_request *r, error *err)
{
    const conversation *c = &r->conversation;
    int context = r->model->context_tokens;
    if (r->prompt.tokens.count >= (size_t)context)
        return error_set(err, ERR_CONTEXT, "the prompt has %zu tokens, and the context %d",
                         r->prompt.tokens.count, context);
    if (r->max_tokens == 0)
        r->max_tokens = r->model->defaults.max_tokens;
    if (r->max_tokens == 0)
        r->max_tokens = !r->prompt.in_reasoning   ? CHAT_TOKENS
                        : c->effort == EFFORT_MAX ? MAX_EFFORT_TOKENS
                                                  : THINKING_TOKENS;
    r->max_tokens = MIN_OF(r->max_tokens, context - (int)r->prompt.tokens.count);

    int *budget = &r->reply.thinking_budget;
    int reserve = MIN_OF(r->max_tokens / 4, MAX_ANSWER_RESERVE);
    if (*budget == 0)
        *budget = r->model->defaults.thinking_budget;
    if (reserve >= MIN_ANSWER_RESERVE && (*budget == 0 || *budget >= r->max_tokens))
        *budget = r->max_tokens - reserve;
    return true;
}

bool request_prepare(api_request *r, const served_model *m, request_reader *read, span body,
                     bool only_count, error *err)
{
    const chat_format *format = m->chat->format;
    *r = (api_request){
        .model = m,
        .kept = json_object_new_array(),
        .conversation = {.thinking = !m->defaults.no_thinking,
                         .effort =
                             m->defaults.usual_effort ? format->usual_effort : m->defaults.effort},
        .content.separator = format->part_separator,
        .reasoning.separator = format->part_separator,
        .reply.unmasked_calls = m->defaults.unmasked_calls,
        .model_name = span_of(m->name),
    };
    if (!r->kept)
        return error_no_memory(err);
    if (!json_parse(body, &r->body, err))
        return error_set(err, err->code, "cannot read the body: %s", err->message);
    if (!json_object_is_type(r->body, json_type_object))
        return error_set(err, ERR_INPUT, "the body must be a JSON object");
    if (!field_text(r->body, "model", &r->model_name, err) ||
        !field_bool(r->body, "stream", &r->stream, err) || !read(r, err) ||
        !read_sampling(r, err) || (!r->reply.raw && !render(r, err)))
        return false;
    if (r->model_name.size > GRAMMAR_MAX_NAME_BYTES) /* every chunk repeats it */
        return error_set(err, ERR_INPUT, "\"model\" has more than %d bytes",
                         GRAMMAR_MAX_NAME_BYTES);
    r->reply.in_reasoning = r->prompt.in_reasoning;
    return only_count ||
           (set_limits(r, err) && reply_open(m->chat, m->index, &r->reply, &r->parser, err));
}

void request_free(api_request *r)
{
    reply_close(r->parser);
    chat_prompt_free(&r->prompt);
    conversation_free(&r->conversation);
    buffer_free(&r->content.text);
    buffer_free(&r->reasoning.text);
    free(r->calls);
    free(r->biases);
    free(r->tools);
    free(r->labels);
    json_object_put(r->kept);
    json_object_put(r->body);
    *r = (api_request){0};
}
