/* For benchmarks/plans.py: after one first call, prints for each image size its first run's time over a later one's. */
#define _POSIX_C_SOURCE 200809L
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "netconv.h"

#define LATER_RUNS 5

static double seconds_of(netconv_session *session, int height, int width) {
    size_t count = 3 * (size_t)height * (size_t)width;
    float *pixels = malloc(count * sizeof *pixels);
    netconv_tensor input = {NULL, NETCONV_FLOAT32, 4, {1, 3, height, width}, pixels, NULL}, output = {0};
    netconv_error error;
    struct timespec start, end;
    for (size_t at = 0; at < count; at++) pixels[at] = 1;
    clock_gettime(CLOCK_MONOTONIC, &start);
    if (netconv_run(session, &input, 1, &output, &error)) exit(!!fputs(error.message, stderr));
    clock_gettime(CLOCK_MONOTONIC, &end);
    free(pixels);
    return (double)(end.tv_sec - start.tv_sec) + (double)(end.tv_nsec - start.tv_nsec) / 1e9;
}

static int ascending(const void *a, const void *b) { return *(const double *)a < *(const double *)b ? -1 : 1; }

int main(int count, char **arguments) {
    netconv_session *session;
    netconv_prepare_process();
    if (netconv_open(arguments[1], NULL, &session, NULL)) return 1;
    seconds_of(session, 640, 640);
    for (int at = 2; at + 1 < count; at += 2) {
        int height = atoi(arguments[at]), width = atoi(arguments[at + 1]);
        double first = seconds_of(session, height, width), later[LATER_RUNS];
        for (int run = 0; run < LATER_RUNS; run++) later[run] = seconds_of(session, height, width);
        qsort(later, LATER_RUNS, sizeof later[0], ascending);
        printf("%f\n", first / later[LATER_RUNS / 2]);
    }
    netconv_close(session);
    return 0;
}
