/* All that differs between operating systems. */
#include "netconv_internal.h"

#include <errno.h>
#ifdef _WIN32
#include <windows.h>
#else
#include <dlfcn.h>
#include <fcntl.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>
#endif

/* A library is never closed, since drivers leave threads behind. */
void *nc_open_library(const char *name) {
#ifdef _WIN32
    return LoadLibraryExA(name, NULL, strpbrk(name, "\\/") ? LOAD_WITH_ALTERED_SEARCH_PATH : 0);
#else
    return dlopen(name, RTLD_NOW | RTLD_LOCAL);
#endif
}

int nc_find_function(void *library, const char *name, void *function) {
#ifdef _WIN32
    FARPROC found = GetProcAddress(library, name);
#else
    void *found = dlsym(library, name);
#endif
    memcpy(function, &found, sizeof found);
    return found != NULL;
}

#ifdef _WIN32

void nc_map_file(Session *session, const char *path) {
    LARGE_INTEGER size;
    HANDLE file = CreateFileA(path, GENERIC_READ, FILE_SHARE_READ, NULL, OPEN_EXISTING, 0, NULL);
    int is_open = file != INVALID_HANDLE_VALUE && GetFileSizeEx(file, &size) && (uint64_t)size.QuadPart <= SIZE_MAX;
    HANDLE mapping = is_open && size.QuadPart ? CreateFileMappingA(file, NULL, PAGE_WRITECOPY, 0, 0, NULL) : NULL;
    session->mapping = mapping ? MapViewOfFile(mapping, FILE_MAP_COPY, 0, 0, 0) : NULL;
    unsigned long code = GetLastError();
    if (mapping) CloseHandle(mapping);
    if (file != INVALID_HANDLE_VALUE) CloseHandle(file);
    if (!is_open || (size.QuadPart && !session->mapping))
        nc_fail(session, NETCONV_BAD_INPUT, "%s cannot be read: Windows gives the error %lu.", path, code);
    session->mapping_size = (size_t)size.QuadPart;
}

void nc_unmap_file(Session *session) {
    if (session->mapping) UnmapViewOfFile(session->mapping);
}

#else

void nc_map_file(Session *session, const char *path) {
    struct stat status;
    int file = open(path, O_RDONLY | O_CLOEXEC), problem = 0;
    if (file < 0 || fstat(file, &status)) {
        problem = errno;
    } else if (S_ISDIR(status.st_mode) || (uint64_t)status.st_size > SIZE_MAX) {
        problem = S_ISDIR(status.st_mode) ? EISDIR : EFBIG;
    } else if (status.st_size) { /* writable but private, in case a driver writes to the constants that it is lent */
        void *mapping = mmap(NULL, (size_t)status.st_size, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0);
        problem = mapping == MAP_FAILED ? errno : 0;
        session->mapping = problem ? NULL : mapping;
        session->mapping_size = (size_t)status.st_size;
    }
    if (file >= 0) close(file);
    if (problem) nc_fail(session, NETCONV_BAD_INPUT, "%s: %s.", path, strerror(problem));
}

void nc_unmap_file(Session *session) {
    if (session->mapping) munmap(session->mapping, session->mapping_size);
}

#endif

/* The whole pages of a mapped constant then stop counting as the process's memory, until they are read again. */
void nc_forget_pages(const Constant *constant) {
#ifdef __linux__
    uintptr_t page = (uintptr_t)sysconf(_SC_PAGESIZE), address = (uintptr_t)constant->bytes;
    uintptr_t start = ROUND_UP(address, page), end = (address + constant->size) / page * page;
    if (start < end) madvise((void *)start, end - start, MADV_DONTNEED);
#else
    (void)constant;
#endif
}

/* Kernels then walk far fewer page tables. */
void nc_want_huge_pages(void *memory, size_t size) {
#ifdef MADV_HUGEPAGE
    madvise(memory, size, MADV_HUGEPAGE);
#else
    (void)memory;
    (void)size;
#endif
}

/* Virtual processors with one name differ in their instruction sets. The other flags vary with Linux's version. */
void nc_append_vector_features(char *text, size_t capacity) {
    static const char STARTS[][6] = {"amx", "asimd", "avx", "fma", "sve"};
    char line[8192];
    FILE *file = fopen("/proc/cpuinfo", "r");
    int is_found = 0, count = 0;
    while (file && !is_found && fgets(line, sizeof line, file))
        is_found = !strncmp(line, "flags", 5) || !strncmp(line, "Features", 8);
    if (file) fclose(file);
    for (const char *word = line; is_found && *word; word += strspn(word, " \t\n")) {
        int length = (int)strcspn(word, " \t\n");
        for (size_t start = 0; start < sizeof STARTS / sizeof STARTS[0]; start++)
            if (!strncmp(word, STARTS[start], strlen(STARTS[start])))
                nc_append(text, capacity, count++ ? " %.*s" : "%.*s", length, word);
        word += length;
    }
}

void netconv_prepare_process(void) {
#ifdef __linux__
    /* Unpinned, PoCL's threads wake on one core. It pins them by number, so not where only some cores are allowed. */
    cpu_set_t cores;
    if (!sched_getaffinity(0, sizeof cores, &cores) && CPU_COUNT(&cores) == sysconf(_SC_NPROCESSORS_CONF))
        setenv("POCL_AFFINITY", "1", 0);
#endif
#ifndef _WIN32
    /* PoCL would compile each kernel again for the sizes of its launch. */
    setenv("POCL_WORK_GROUP_SPECIALIZATION", "0", 0);
#endif
}
