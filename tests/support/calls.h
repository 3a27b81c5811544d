/* DeepSeek's and GLM's tool calls, for writing replies in tests. */
#ifndef RORQUAL_TESTS_CALLS_H
#define RORQUAL_TESTS_CALLS_H

#define OPEN_TAG(rest) "<｜DSML｜" rest ">"
#define CLOSE_TAG(name) "</｜DSML｜" name ">"
#define TEXT_START(key) OPEN_TAG("parameter name=\"" key "\" string=\"true\"")
#define JSON_START(key) OPEN_TAG("parameter name=\"" key "\" string=\"false\"")
#define TEXT_ARGUMENT(key, text) TEXT_START(key) text CLOSE_TAG("parameter") "\n"
#define JSON_ARGUMENT(key, text) JSON_START(key) text CLOSE_TAG("parameter") "\n"
#define INVOKE_START(name) OPEN_TAG("invoke name=\"" name "\"") "\n"
#define INVOKE(name, arguments) INVOKE_START(name) arguments CLOSE_TAG("invoke") "\n"
#define CALLS_START "\n\n" OPEN_TAG("tool_calls") "\n"
#define CALLS(invokes) CALLS_START invokes CLOSE_TAG("tool_calls")

#define GLM_ARGUMENT(key, text) "<arg_key>" key "</arg_key><arg_value>" text "</arg_value>"
#define GLM_CALL(name, arguments) "<tool_call>" name arguments "</tool_call>"

#endif
