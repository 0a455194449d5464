/* The files and the messages of netconv-run. They are no part of the library. */
#ifndef NETCONV_RUN_FILES_H
#define NETCONV_RUN_FILES_H

#ifndef _GNU_SOURCE
#define _GNU_SOURCE
#endif
#ifndef _CRT_SECURE_NO_WARNINGS
#define _CRT_SECURE_NO_WARNINGS
#endif

#include <stdio.h>

#include "netconv.h"

/* Prints an error, and ends the program with that status. */
#ifdef __GNUC__
__attribute__((noreturn))
#endif
void quit(int status, const char *format, ...);

void *allocate(size_t count, size_t size);
char *joined(const char *first, const char *second);

/* Names come from a model, so their control codes are escaped. */
void print_plain(FILE *stream, const char *text);
void print_json_text(FILE *stream, const char *text);

int is_same_file(const char *first, const char *second);
int make_folders(const char *path, int mode);
FILE *create_file(const char *path);
void close_file(FILE *file, const char *path);

/* The caller frees the tensor's data. */
netconv_tensor read_npy(const char *path);
void write_npy(const char *path, const netconv_tensor *tensor);

#endif
