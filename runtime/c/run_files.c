/* The files and the messages of netconv-run. */
#include "run_files.h"

#include <errno.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#ifdef _WIN32
#include <direct.h>
#define mkdir(path, mode) ((void)(mode), _mkdir(path))
#endif

#define MOST_HEADER_BYTES 65535

/* NumPy's code of each type. It has none for bfloat16, which it saves as two bytes of no type. */
static const char CODES[][3] = {"f4", "f2", "V2", "f8", "b1", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8"};

void quit(int status, const char *format, ...) {
    char message[4096];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    fputs(status == NETCONV_MISMATCH ? "FAIL: " : "Error: ", stderr);
    print_plain(stderr, message);
    fputc('\n', stderr);
    exit(status);
}

void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    if (!memory) quit(NETCONV_BAD_INPUT, "There is not enough memory for the inputs.");
    return memory;
}

char *joined(const char *first, const char *second) {
    return strcat(strcpy(allocate(strlen(first) + strlen(second) + 1, 1), first), second);
}

void print_plain(FILE *stream, const char *text) {
    for (; *text; text++) fprintf(stream, (unsigned char)*text < 32 || *text == 127 ? "\\x%02x" : "%c", *text);
}

void print_json_text(FILE *stream, const char *text) {
    fputc('"', stream);
    for (; *text; text++) fprintf(stream, (unsigned char)*text < 32 || strchr("\"\\", *text) ? "\\u%04x" : "%c", *text);
    fputc('"', stream);
}

int is_same_file(const char *first, const char *second) {
#ifdef _WIN32
    char a[4096], b[4096];
    return _fullpath(a, first, sizeof a) && _fullpath(b, second, sizeof b) && !_stricmp(a, b);
#else
    struct stat a, b;
    return !stat(first, &a) && !stat(second, &b) && a.st_dev == b.st_dev && a.st_ino == b.st_ino;
#endif
}

int make_folders(const char *path, int mode) {
    struct stat status;
    char *part = joined(path, "/");
    for (char *end = part + 1; (end = strpbrk(end, "/\\")); end++) {
        char separator = *end;
        *end = 0;
        mkdir(part, mode);
        *end = separator;
    }
    free(part);
    return !stat(path, &status) && (status.st_mode & S_IFMT) == S_IFDIR;
}

FILE *create_file(const char *path) {
    FILE *file = fopen(path, "wb");
    if (!file) quit(NETCONV_BAD_INPUT, "%s: %s.", path, strerror(errno));
    return file;
}

void close_file(FILE *file, const char *path) {
    int has_failed = ferror(file);
    if (fclose(file) || has_failed) quit(NETCONV_BAD_INPUT, "%s could not be written: %s.", path, strerror(errno));
}

/* Returns what follows a key in the header, which is a Python dict. */
static const char *after_key(const char *header, const char *key, const char *path) {
    const char *found = strstr(header, key);
    if (!found) quit(NETCONV_BAD_INPUT, "%s is not a .npy file of a plain array. Write it with numpy.save.", path);
    found += strlen(key);
    return found + strspn(found, "'\": ");
}

static size_t element_count(const netconv_tensor *tensor) {
    double count = 1;
    for (int axis = 0; axis < tensor->rank; axis++) count *= (double)tensor->shape[axis];
    if (count > INT32_MAX)
        quit(NETCONV_BAD_INPUT, "An array has more than 2,147,483,647 elements, which is the limit.");
    return (size_t)count;
}

/* NumPy saves a transposed array in Fortran's order, and another machine's with its bytes swapped. */
static void *in_usual_order(const netconv_tensor *tensor, const char *stored, int is_fortran, int is_swapped) {
    size_t count = element_count(tensor), size = netconv_type_size(tensor->type);
    char *data = allocate(count, size);
    for (size_t position = 0; position < count; position++) {
        size_t source = is_fortran ? 0 : position, rest = position;
        for (int axis = tensor->rank - 1; is_fortran && axis >= 0; axis--) {
            source = source * (size_t)tensor->shape[axis] + rest % (size_t)tensor->shape[axis];
            rest /= (size_t)tensor->shape[axis];
        }
        for (size_t byte = 0; byte < size; byte++)
            data[position * size + byte] = stored[source * size + (is_swapped ? size - 1 - byte : byte)];
    }
    return data;
}

netconv_tensor read_npy(const char *path) {
    netconv_tensor tensor = {0};
    unsigned char start[12] = {0};
    char header[MOST_HEADER_BYTES + 1] = "";
    FILE *file = fopen(path, "rb");
    if (!file) quit(NETCONV_BAD_INPUT, "%s: %s.", path, strerror(errno));
    if (fread(start, 10, 1, file) && !memcmp(start, "\x93NUMPY", 6) && (start[6] == 1 || fread(start + 10, 2, 1, file))
        && !start[10] && !start[11] && !fread(header, start[8] + 256u * start[9], 1, file))
        header[0] = 0;
    const char *code = after_key(header, "descr", path), *shape = after_key(header, "shape", path);
    int type = 0, is_fortran = *after_key(header, "fortran_order", path) == 'T';
    while (type <= NETCONV_UINT64 && (!*code || strncmp(code + 1, CODES[type], 2) || !strchr("'\"", code[3]))) type++;
    if (type > NETCONV_UINT64)
        quit(NETCONV_BAD_INPUT, "%s has a type that no plan takes. Convert it with astype.", path);
    tensor.type = (netconv_type)type;
    for (char *end; (shape += strspn(shape, "(, L")), *shape >= '0' && *shape <= '9'; shape = end) {
        if (tensor.rank == NETCONV_MAX_RANK)
            quit(NETCONV_BAD_INPUT, "%s has more than %d axes.", path, NETCONV_MAX_RANK);
        tensor.shape[tensor.rank++] = strtoll(shape, &end, 10);
    }
    size_t count = element_count(&tensor), size = netconv_type_size(tensor.type);
    char *data = allocate(count, size);
    if (fread(data, size, count, file) != count) quit(NETCONV_BAD_INPUT, "%s is cut short. Copy it again.", path);
    fclose(file);
    tensor.data = is_fortran || *code == '>' ? in_usual_order(&tensor, data, is_fortran, *code == '>') : data;
    if (tensor.data != data) free(data);
    return tensor;
}

void write_npy(const char *path, const netconv_tensor *tensor) {
    char header[640];
    int length = sprintf(header, "{'descr': '<%s', 'fortran_order': False, 'shape': (", CODES[tensor->type]);
    for (int axis = 0; axis < tensor->rank; axis++)
        length += sprintf(header + length, "%d, ", (int)tensor->shape[axis]);
    length += sprintf(header + length, ")}");
    int padded = (10 + length + 64) / 64 * 64 - 10; /* so that the elements start at a multiple of 64 */
    FILE *file = create_file(path);
    fprintf(file, "\x93NUMPY%c%c%c%c%-*s\n", 1, 0, padded % 256, padded / 256, padded - 1, header);
    fwrite(tensor->data, netconv_type_size(tensor->type), element_count(tensor), file);
    close_file(file, path);
}
