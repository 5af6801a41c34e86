/* Calls `main` with binary input and output. It stands in for MinGW's start-up code, which Zig would
 * spend minutes compiling. */
#include <fcntl.h>
#include <io.h>
#include <stdlib.h>

int _configure_narrow_argv(int mode);
int main(int count, char **given);
void __main(void) {}

void start(void) {
    _configure_narrow_argv(1);
    _setmode(0, _O_BINARY), _setmode(1, _O_BINARY);
    exit(main(__argc, __argv));
}
