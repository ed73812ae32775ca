/* As Yama's ptrace_scope 1 has it, only an ancestor may open a process's memory. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static int is_below_us(int pid) {
    while (pid > 1 && pid != getpid()) {
        char path[64], text[512] = "";
        snprintf(path, sizeof path, "/proc/%d/stat", pid);
        FILE *file = fopen(path, "r");
        if (!file) return 0;
        fread(text, 1, sizeof text - 1, file);
        fclose(file);
        if (!strrchr(text, ')') || sscanf(strrchr(text, ')'), ") %*c %d", &pid) != 1) return 0;
    }
    return pid == getpid();
}

int open64(const char *path, int flags, ...) {
    int pid, end = 0;
    if (sscanf(path, "/proc/%d/mem%n", &pid, &end) == 1 && end && !is_below_us(pid)) {
        errno = EACCES;
        return -1;
    }
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    return openat(AT_FDCWD, path, flags, mode);
}
