/* What all the test programs share. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define COUNT(array) (sizeof(array) / sizeof *(array))
#define CHECK(condition) EQUAL(!!(condition), 1)
#define OK(call) EQUAL(call, 0)
#define EQUAL(left, right) check_equal((long long)(left), (long long)(right), #left, __FILE__, __LINE__)

static inline void check_equal(long long left, long long right, const char *text, const char *file, int line) {
    if (left != right) {
        fprintf(stderr, "%s:%d: %s is %lld, not %lld\n", file, line, text, left, right);
        _exit(1);
    }
}

/* New memory, whose bytes depend on their place and on the seed. */
static inline char *pattern(size_t length, int seed) {
    char *bytes = malloc(length + 1);
    for (size_t i = 0; i < length; i++) bytes[i] = (char)(i % 251 + 7 * seed);
    return bytes;
}

static inline bool has_pattern(const char *bytes, size_t length, int seed) {
    for (size_t i = 0; i < length; i++)
        if (bytes[i] != (char)(i % 251 + 7 * seed)) return false;
    return true;
}
