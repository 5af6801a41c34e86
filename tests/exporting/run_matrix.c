/* Usage: run_matrix OUTPUT ROWS_PER_CALL < rows > results. Both are raw float64. */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

int main(int count, char **given) {
    int output = atoi(given[1]);
    size_t most = atoi(given[2]), n_columns = model_n_columns(), width = model_width(output), n;
    double *rows = malloc(8 * most * n_columns), *out = malloc(8 * most * width);
    model_context *context = model_open();
    fputs(model_processor(), stderr);
    while ((n = fread(rows, 8 * n_columns, most, stdin))) {
        if (model_from_matrix(context, output, rows, n, n_columns, out))
            return fputs(model_message(context), stderr), 1;
        fwrite(out, 8 * width, n, stdout);
    }
    return count != 3;
}
