/* A client that names only libucp.so.0 finds libucs's logger through it, so this library has one.
 * Rust cannot define a function that takes any number of arguments. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <stdio.h>

typedef void dispatch(const char *file, unsigned line, const char *function, int level, void *component, const char *format, ...);
dispatch ucs_log_dispatch;

void ucs_log_dispatch(const char *file, unsigned line, const char *function, int level, void *component, const char *format, ...) {
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    dispatch *real = (dispatch *)dlsym(RTLD_NEXT, "ucs_log_dispatch");
    if (real) real(file, line, function, level, component, "%s", text);
    else fprintf(stderr, "%s:%u: %s\n", file, line, text);
}
