# The folder that holds memlane_plugin.h. A plugin links nothing of Memlane's.
INCLUDE ?= @INCLUDE@
CFLAGS ?= -O2 -g -Wall -Wextra -Werror

libmemlane_skeleton.so: skeleton.c
	$(CC) $(CFLAGS) -I"$(INCLUDE)" -shared -fPIC -fvisibility=hidden -o $@ $< $(LDFLAGS)

.PHONY: clean
clean:
	rm -f libmemlane_skeleton.so
