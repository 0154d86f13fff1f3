/* The baseline's init. It prints "started", loads the modules that our init loads on QEMU, and
 * prints "loaded". */
#define _GNU_SOURCE
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int main(void) {
    dprintf(1, "started\n");
    glob_t modules;
    if (glob("/modules/*", 0, NULL, &modules) != 0)
        return 1;
    for (size_t i = 0; i < modules.gl_pathc; i++)
        if (!strstr(modules.gl_pathv[i], "vsock") &&
            syscall(SYS_finit_module, open(modules.gl_pathv[i], O_RDONLY), "", 0) != 0)
            return 1;
    dprintf(1, "loaded\n");
    return pause();
}
