#include "chat/split_rules.h"

#include "base/util.h"

/* The reference tokenizer has Unicode 16's categories, and PCRE2 on Debian 12 and Ubuntu 24.04 has
 * Unicode 14's. So each category also lists what 15 and 16 added, the newer emoji among it. */
#define LETTERS                                                                                    \
    "\\p{L}\\x{1C89}-\\x{1C8A}\\x{A7CB}-\\x{A7CD}\\x{A7DA}-\\x{A7DC}\\x{105C0}-\\x{105F3}"         \
    "\\x{10D4A}-\\x{10D65}\\x{10D6F}-\\x{10D85}\\x{10EC2}-\\x{10EC4}\\x{1123F}-\\x{11240}"         \
    "\\x{11380}-\\x{11389}\\x{1138B}\\x{1138E}\\x{11390}-\\x{113B5}\\x{113B7}\\x{113D1}"           \
    "\\x{113D3}\\x{11BC0}-\\x{11BE0}\\x{11F02}\\x{11F04}-\\x{11F10}\\x{11F12}-\\x{11F33}"          \
    "\\x{1342F}\\x{13441}-\\x{13446}\\x{13460}-\\x{143FA}\\x{16100}-\\x{1611D}"                    \
    "\\x{16D40}-\\x{16D6C}\\x{18CFF}\\x{1B132}\\x{1B155}\\x{1DF25}-\\x{1DF2A}"                     \
    "\\x{1E030}-\\x{1E06D}\\x{1E4D0}-\\x{1E4EB}\\x{1E5D0}-\\x{1E5ED}\\x{1E5F0}\\x{2B739}"          \
    "\\x{2EBF0}-\\x{2EE5D}\\x{31350}-\\x{323AF}"
#define MARKS                                                                                      \
    "\\p{M}\\x{897}\\x{CF3}\\x{ECE}\\x{10D69}-\\x{10D6D}\\x{10EFC}-\\x{10EFF}\\x{11241}"           \
    "\\x{113B8}-\\x{113C0}\\x{113C2}\\x{113C5}\\x{113C7}-\\x{113CA}\\x{113CC}-\\x{113D0}"          \
    "\\x{113D2}\\x{113E1}-\\x{113E2}\\x{11F00}-\\x{11F01}\\x{11F03}\\x{11F34}-\\x{11F3A}"          \
    "\\x{11F3E}-\\x{11F42}\\x{11F5A}\\x{13440}\\x{13447}-\\x{13455}\\x{1611E}-\\x{1612F}"          \
    "\\x{1E08F}\\x{1E4EC}-\\x{1E4EF}\\x{1E5EE}-\\x{1E5EF}"
#define NUMBERS                                                                                    \
    "\\p{N}\\x{10D40}-\\x{10D49}\\x{116D0}-\\x{116E3}\\x{11BF0}-\\x{11BF9}\\x{11F50}-\\x{11F59}"   \
    "\\x{16130}-\\x{16139}\\x{16D70}-\\x{16D79}\\x{1CCF0}-\\x{1CCF9}\\x{1D2C0}-\\x{1D2D3}"         \
    "\\x{1E4F0}-\\x{1E4F9}\\x{1E5F1}-\\x{1E5FA}"
#define SIGNS                                                                                      \
    "\\p{P}\\p{S}\\x{1B4E}-\\x{1B4F}\\x{1B7F}\\x{2427}-\\x{2429}\\x{2FFC}-\\x{2FFF}"               \
    "\\x{31E4}-\\x{31E5}\\x{31EF}\\x{10D6E}\\x{10D8E}-\\x{10D8F}\\x{113D4}-\\x{113D5}"             \
    "\\x{113D7}-\\x{113D8}\\x{11B00}-\\x{11B09}\\x{11BE1}\\x{11F43}-\\x{11F4F}"                    \
    "\\x{16D6D}-\\x{16D6F}\\x{1CC00}-\\x{1CCEF}\\x{1CD00}-\\x{1CEB3}\\x{1E5FF}\\x{1F6DC}"          \
    "\\x{1F774}-\\x{1F776}\\x{1F77B}-\\x{1F7D9}\\x{1F8B2}-\\x{1F8BB}\\x{1F8C0}-\\x{1F8C1}"         \
    "\\x{1FA75}-\\x{1FA77}\\x{1FA87}-\\x{1FA89}\\x{1FA8F}-\\x{1FAC6}\\x{1FACE}-\\x{1FADC}"         \
    "\\x{1FADF}-\\x{1FAE9}\\x{1FAF7}-\\x{1FAF8}\\x{1FBCB}-\\x{1FBEF}"

/* PCRE2's own \s also takes U+180E. */
#define SPACES "\\x09-\\x0D\\x{85}\\p{Z}"
#define SPACE_RUNS "|[" SPACES "]*[\\r\\n]+|[" SPACES "]+(?![^" SPACES "])|[" SPACES "]+"

static const char *const deepseek_passes[MAX_SPLIT_PASSES + 1] = {
    "[" NUMBERS "]{1,3}",
    "[\\x{4E00}-\\x{9FA5}\\x{3040}-\\x{30FF}]+",
    ("[!-/:-@\\[-`{-~][A-Za-z]+"
     "|[^\\r\\n" LETTERS SIGNS "]?[" LETTERS MARKS "]+"
     "| ?[" SIGNS "]+[\\r\\n]*" SPACE_RUNS),
};

static const char *const glm_passes[MAX_SPLIT_PASSES + 1] = {
    ("(?i:'s|'t|'re|'ve|'m|'ll|'d)"
     "|[^\\r\\n" LETTERS NUMBERS "]?[" LETTERS "]+"
     "|[" NUMBERS "]{1,3}"
     "| ?[^" SPACES LETTERS NUMBERS "]+[\\r\\n]*" SPACE_RUNS),
};

static const split_rules rules[] = {
    {"joyai-llm", deepseek_passes, false},
    {"deepseek-v3", deepseek_passes, false},
    {"glm4", glm_passes, true},
};

const split_rules *split_rules_find(gguf_string name)
{
    for (size_t i = 0; i < COUNT_OF(rules); i++)
        if (gguf_string_is(name, rules[i].name))
            return &rules[i];
    return NULL;
}
