/* What --generate prints: files made from the tables of commands, options and models. */
#ifndef RORQUAL_CLI_CORE_GENERATE_H
#define RORQUAL_CLI_CORE_GENERATE_H

#include "cli/core/commands.h"

/* The first is the default. */
typedef struct {
    const command *first, *end;
} command_list;

void generate_man_page(command_list commands);

/* `shell` is bash, zsh or fish. */
void generate_completion(const char *shell, command_list commands);

#endif
