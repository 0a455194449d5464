/* Classifies a photograph with an ImageNet classifier.
 *
 *   netconv compile resnet18.onnx
 *   netconv runner runner
 *   cc -O2 -Irunner examples/c/classify.c runner/netconv_*.c -ldl -lm -o classify
 *   djpeg photo.jpg > photo.ppm        # or save it as PPM in any image editor
 *   ./classify resnet18.plan photo.ppm [labels.txt]
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "netconv.h"

#define BEST 5
#define KEPT_SHARE 0.875 /* of the shorter side, as in resizing to 256 and cropping 224 */

static const float MEAN[3] = {0.485f, 0.456f, 0.406f}, DEVIATION[3] = {0.229f, 0.224f, 0.225f};

typedef struct {
    int width, height;
    unsigned char *pixels;
} Photo;

static void stop(const char *subject, const char *problem) {
    fprintf(stderr, "%s%s\n", subject, problem);
    exit(1);
}

static int header_number(FILE *file) {
    int number = 0;
    char space;
    while (fscanf(file, " %1[#]%*[^\n]", (char[2]){0}) == 1) {
    } /* comments */
    return fscanf(file, "%5d%c", &number, &space) == 2 ? number : 0;
}

static Photo read_ppm(const char *path) {
    Photo photo = {0, 0, NULL};
    FILE *file = fopen(path, "rb");
    if (!file || fgetc(file) != 'P' || fgetc(file) != '6') stop(path, " is not a PPM file.");
    photo.width = header_number(file);
    photo.height = header_number(file);
    if (photo.width < 1 || photo.height < 1 || header_number(file) != 255) stop(path, " is not a PPM file of 8 bits.");
    size_t size = 3 * (size_t)photo.width * (size_t)photo.height;
    if (!(photo.pixels = malloc(size)) || !fread(photo.pixels, size, 1, file)) stop(path, " is cut short.");
    fclose(file);
    return photo;
}

/* Takes the centre of the photograph. Each value is the mean of the pixels that it covers. */
static void preprocess(const Photo *photo, int side, float *planes) {
    double step = KEPT_SHARE * (photo->width < photo->height ? photo->width : photo->height) / side;
    double left = (photo->width - step * side) / 2, top = (photo->height - step * side) / 2;
    int span = step < 1 ? 1 : (int)(step + 0.5);
    for (int at = 0; at < 3 * side * side; at++) {
        int channel = at / (side * side), y = (int)(top + at / side % side * step), x = (int)(left + at % side * step);
        float sum = 0;
        for (int row = y; row < y + span; row++)
            for (int column = x; column < x + span; column++)
                sum += photo->pixels[3 * ((size_t)row * photo->width + column) + channel];
        planes[at] = (sum / (255.0f * span * span) - MEAN[channel]) / DEVIATION[channel];
    }
}

static void print_label(const char *path, int number) {
    char line[256] = "\n";
    FILE *file = path ? fopen(path, "r") : NULL;
    while (file && number-- >= 0 && fgets(line, sizeof line, file)) {
    }
    printf("%.*s\n", (int)strcspn(line, "\r\n"), line);
    if (file) fclose(file);
}

int main(int count, char **arguments) {
    netconv_session *session;
    netconv_error error;
    if (count < 3) stop(arguments[0], " M.plan PHOTO.ppm [LABELS.txt]");
    netconv_prepare_process();
    if (netconv_open(arguments[1], NULL, &session, &error)) stop("", error.message);
    const netconv_port *port = netconv_input(session, 0);
    if (!port || port->rank != 4 || netconv_output_count(session) != 1
        || netconv_output(session, 0)->type != NETCONV_FLOAT32)
        stop(arguments[1], " is not an image classifier.");

    int side = (int)port->high[2];
    Photo photo = read_ppm(arguments[2]);
    float *planes = malloc(3 * (size_t)side * side * sizeof *planes);
    if (!planes) stop("", "There is not enough memory.");
    preprocess(&photo, side, planes);
    netconv_tensor input = {NULL, NETCONV_FLOAT32, 4, {1, 3, side, side}, planes, NULL}, output = {0};
    if (netconv_run(session, &input, 1, &output, &error)) stop("", error.message);

    const float *scores = output.data;
    int classes = (int)output.shape[1];
    for (int place = 0; place < BEST; place++) {
        for (int number = 0; number < classes; number++) {
            int better = 0;
            for (int other = 0; other < classes; other++) better += scores[other] > scores[number];
            if (better != place) continue;
            printf("%4d %8.3f  ", number, scores[number]);
            print_label(count > 3 ? arguments[3] : NULL, number);
        }
    }
    netconv_close(session);
    free(planes);
    free(photo.pixels);
    return 0;
}
