#ifndef RORQUAL_CLI_CORE_READ_FAULT_H
#define RORQUAL_CLI_CORE_READ_FAULT_H

/* From now on, a mapped file that fails to give a page ends the program with a message. */
void read_fault_catch(void);

#endif
