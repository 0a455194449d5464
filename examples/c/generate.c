/* Answers a question with SmolLM2-135M, whose cache stays on the device. examples/generate.py says how to export it.
 *
 *   netconv compile smollm2/model.onnx -o smollm2.plan --state auto \
 *       --input-shape sequence_length=1:256 --input-shape past_sequence_length=0:512
 *   netconv runner runner
 *   cc -O2 -Irunner examples/c/generate.c runner/netconv_*.c -ldl -lm -o generate
 *   ./generate smollm2.plan smollm2/vocab.json "What is the capital of France?"
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "netconv.h"

#define MOST_WORDS 65536
#define MOST_PROMPT 256
#define MOST_NEW 128
#define START_OF_TURN "<|im_start|>"
#define END_OF_TURN "<|im_end|>"

typedef char Word[128]; /* the bytes of one token */

static void stop(const char *subject, const char *problem) {
    fprintf(stderr, "%s%s\n", subject, problem);
    exit(1);
}

/* The vocabulary spells each byte as one printable character. Those that are none themselves follow U+00FF in order. */
static char byte_of(unsigned character) {
    if (character < 256) return (char)character;
    character -= 256;
    return (char)(character <= 32 ? character : character <= 66 ? character + 94 : 173);
}

/* Reads a JSON object that maps each token to its number. */
static Word *read_vocabulary(const char *path) {
    Word *words = calloc(MOST_WORDS, sizeof *words);
    FILE *file = fopen(path, "rb");
    if (!file || !words) stop(path, " cannot be read.");
    for (int next; (next = fgetc(file)) != EOF;) {
        Word word = "";
        unsigned number, length = 0;
        if (next != '"') continue;
        while ((next = fgetc(file)) != '"' && next != EOF) {
            unsigned character = (unsigned)next;
            if (next >= 0xC0) character = (character & 31) << 6 | (fgetc(file) & 63); /* two bytes of UTF-8 */
            if (next == '\\' && (character = (unsigned)fgetc(file)) == 'u' && fscanf(file, "%4x", &character) != 1)
                break;
            if (length + 1 < sizeof word) word[length++] = byte_of(character);
        }
        if (fscanf(file, " : %u", &number) != 1 || number >= MOST_WORDS) stop(path, " is not a vocabulary.");
        strcpy(words[number], word);
    }
    fclose(file);
    return words;
}

/* Returns the number of the token that is spelt as these two together, or MOST_WORDS if there is none. */
static int find(Word *words, const char *first, const char *second) {
    size_t length = strlen(first);
    int number = 0;
    while (number < MOST_WORDS && (strncmp(words[number], first, length) || strcmp(words[number] + length, second)))
        number++;
    return number;
}

/* Appends the text's tokens, and returns their new count. It starts from single bytes, and again and again joins the
 * two neighbours that make the earliest token of the vocabulary. */
static int encode(Word *words, const char *text, int64_t *tokens, int start) {
    int count = start, joined[MOST_PROMPT]; /* what each token and the next would make */
    for (; *text; text++) {
        if (count + 1 >= MOST_PROMPT) stop("", "The question is too long.");
        tokens[count] = find(words, (char[2]){*text}, "");
        count += tokens[count] < MOST_WORDS;
    }
    for (int at = start; at + 1 < count; at++) joined[at] = find(words, words[tokens[at]], words[tokens[at + 1]]);
    for (;;) {
        int best = start;
        for (int at = start; at + 1 < count; at++) best = joined[at] < joined[best] ? at : best;
        if (best + 1 >= count || joined[best] == MOST_WORDS) return count;
        tokens[best] = joined[best];
        for (int at = best + 1; at + 1 < count; at++) tokens[at] = tokens[at + 1];
        for (int at = best + 1; at + 2 < count; at++) joined[at] = joined[at + 1];
        count--;
        for (int at = best > start ? best - 1 : best; at <= best && at + 1 < count; at++)
            joined[at] = find(words, words[tokens[at]], words[tokens[at + 1]]);
    }
}

/* Puts the question into the form of the chats that the model has learnt from. */
static int make_prompt(Word *words, const char *question, int64_t *tokens) {
    const char *parts[] = {START_OF_TURN, "system\nYou are a helpful AI assistant.",
                           END_OF_TURN,   "\n",
                           START_OF_TURN, "user\n",
                           question,      END_OF_TURN,
                           "\n",          START_OF_TURN,
                           "assistant\n"};
    int count = 0;
    for (size_t part = 0; part < sizeof parts / sizeof parts[0]; part++) {
        if (count + 1 >= MOST_PROMPT) stop("", "The question is too long.");
        if (parts[part] != question && parts[part][0] == '<')
            tokens[count++] = find(words, parts[part], "");
        else
            count = encode(words, parts[part], tokens, count);
    }
    return count;
}

/* Gives the model the new tokens, which follow `past` earlier ones, and returns the most likely next one. */
static int64_t next_token(netconv_session *session, const int64_t *tokens, int count, int past) {
    int64_t mask[MOST_PROMPT + MOST_NEW], positions[MOST_PROMPT], best = 0;
    for (int at = 0; at < past + count; at++) mask[at] = 1;
    for (int at = 0; at < count; at++) positions[at] = past + at;
    netconv_tensor logits = {0}, inputs[] = {
                                     {"input_ids", NETCONV_INT64, 2, {1, count}, tokens, NULL},
                                     {"attention_mask", NETCONV_INT64, 2, {1, past + count}, mask, NULL},
                                     {"position_ids", NETCONV_INT64, 2, {1, count}, positions, NULL},
                                 };
    netconv_error error;
    if (netconv_run(session, inputs, 3, &logits, &error)) stop("", error.message);
    const float *last = (const float *)logits.data + (count - 1) * logits.shape[2];
    for (int64_t number = 1; number < logits.shape[2] && number < MOST_WORDS; number++)
        if (last[number] > last[best]) best = number;
    return best;
}

int main(int count, char **arguments) {
    netconv_session *session;
    netconv_error error;
    int64_t tokens[MOST_PROMPT];
    if (count != 4) stop(arguments[0], " M.plan VOCAB.json QUESTION");
    netconv_prepare_process();
    if (netconv_open(arguments[1], NULL, &session, &error)) stop("", error.message);
    if (netconv_output_count(session) != 1) stop(arguments[1], " has no state. Compile it with --state auto.");
    Word *words = read_vocabulary(arguments[2]);

    int fresh = make_prompt(words, arguments[3], tokens);
    for (int step = 0, past = 0; step < MOST_NEW; step++) {
        tokens[0] = next_token(session, tokens, fresh, past);
        past += fresh;
        fresh = 1;
        if (!strcmp(words[tokens[0]], END_OF_TURN)) break;
        fputs(words[tokens[0]], stdout);
        fflush(stdout);
    }
    putchar('\n');
    netconv_close(session);
    free(words);
    return 0;
}
