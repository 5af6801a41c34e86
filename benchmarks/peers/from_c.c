/* Times one request after another from C, on one thread. Prints the mean nanoseconds for each,
 * once for each of five rounds that follow a warm-up.
 * Usage: from_c LIBRARY ROWS N_COLUMNS, where ROWS is a file of comma-separated cells.
 * Compile it with -DEARLYVOTE, -DLLEAVES, -DTL2CGEN, -DTIMBER or -DONNX. With -DNAMED, the first
 * line of ROWS has the columns' names, and a cell that is not a number is text. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

enum { MOST_CELLS = 1 << 21, MOST_COLUMNS = 1024 };
static char *texts[MOST_CELLS], *names[MOST_COLUMNS]; /* A cell's text is null if it is a number. */
static double numbers[MOST_CELLS], out[1024];
static int width;

#if defined(EARLYVOTE)
#include "model.h"
static model_context *context;
static void prepare(const char *path) { context = model_open(); }
static void predict(int first) {
#ifdef NAMED
    model_value values[MOST_COLUMNS];
    for (int at = 0; at < width; at++) {
        const char *text = texts[first + at];
        values[at] = (model_value){names[at], text ? MODEL_TEXT : MODEL_NUMBER, numbers[first + at], text, -1};
    }
    int status = model_from_values(context, MODEL_PREDICT, values, 1, width, out);
#else
    int status = model_from_matrix(context, MODEL_PREDICT, numbers + first, 1, width, out);
#endif
    if (status) fputs(model_message(context), stderr), exit(1);
}

#elif defined(LLEAVES)
static void (*run)(const double *, double *, int, int);
static void prepare(const char *path) { run = dlsym(dlopen(path, RTLD_NOW), "forest_root"); }
static void predict(int first) { out[0] = 0, run(numbers + first, out, 0, 1); }

#elif defined(TL2CGEN)
static void (*run)(double *, int, double *); /* It overwrites its row with bin numbers. */
static void prepare(const char *path) { run = dlsym(dlopen(path, RTLD_NOW), "predict"); }
static void predict(int first) {
    double row[MOST_COLUMNS];
    memcpy(row, numbers + first, 8 * width), memset(out, 0, 8 * 64);
    run(row, 1, out);
}

#elif defined(TIMBER)
static int (*run)(const float *, float *, void *);
static void *context;
static void prepare(const char *path) {
    void *library = dlopen(path, RTLD_NOW);
    ((int (*)(void **))dlsym(library, "timber_init"))(&context);
    run = dlsym(library, "timber_infer_single");
}
static void predict(int first) {
    float row[MOST_COLUMNS];
    for (int at = 0; at < width; at++) row[at] = numbers[first + at];
    run(row, (float *)out, context);
}

#elif defined(ONNX)
#include <onnxruntime_c_api.h>
#define TRY(call) do { OrtStatus *status = api->call; if (status) fputs(api->GetErrorMessage(status), stderr), exit(1); } while (0)
static const OrtApi *api;
static OrtSession *session;
static OrtAllocator *allocator;
static OrtValue *inputs[MOST_COLUMNS];
static char *input_names[MOST_COLUMNS], *label;
static float *cells[MOST_COLUMNS];
static size_t n_inputs;
static void prepare(const char *path) {
    OrtEnv *environment;
    OrtSessionOptions *options;
    api = OrtGetApiBase()->GetApi(ORT_API_VERSION);
    TRY(CreateEnv(ORT_LOGGING_LEVEL_ERROR, "", &environment));
    TRY(CreateSessionOptions(&options));
    TRY(SetIntraOpNumThreads(options, 1));
    TRY(CreateSession(environment, path, options, &session));
    TRY(GetAllocatorWithDefaultOptions(&allocator));
    TRY(SessionGetOutputName(session, 0, allocator, &label));
    TRY(SessionGetInputCount(session, &n_inputs));
    for (size_t at = 0; at < n_inputs; at++) { /* The tensors are made once, and refilled. */
        int64_t shape[] = {1, width / n_inputs};
        int type = texts[at] ? ONNX_TENSOR_ELEMENT_DATA_TYPE_STRING : ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT;
        TRY(SessionGetInputName(session, at, allocator, &input_names[at]));
        TRY(CreateTensorAsOrtValue(allocator, shape, 2, type, &inputs[at]));
        if (!texts[at]) TRY(GetTensorMutableData(inputs[at], (void **)&cells[at]));
    }
}
static void predict(int first) {
    for (int at = 0; at < width; at++) {
        if (texts[first + at]) TRY(FillStringTensorElement(inputs[at], texts[first + at], 0));
        else *(n_inputs == 1 ? cells[0] + at : cells[at]) = numbers[first + at];
    }
    OrtValue *result = NULL;
    TRY(Run(session, NULL, (const char **)input_names, (const OrtValue **)inputs, n_inputs, (const char **)&label, 1, &result));
    api->ReleaseValue(result);
}
#endif

int main(int count, char **given) {
    FILE *file = fopen(given[2], "r");
    char cell[256], *end;
    int n_cells = 0;
    width = atoi(given[3]);
#ifdef NAMED
    for (int at = 0; at < width && fscanf(file, "%255[^,\n]%*c", cell) == 1; at++) names[at] = strdup(cell);
#endif
    for (; n_cells < MOST_CELLS && fscanf(file, "%255[^,\n]%*c", cell) == 1; n_cells++) {
        numbers[n_cells] = strtod(cell, &end);
        texts[n_cells] = *end ? strdup(cell) : NULL;
    }
    prepare(given[1]);
    for (int round = 0; round < 6; round++) {
        struct timespec start, stop;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int first = 0; first + width <= n_cells; first += width) predict(first);
        clock_gettime(CLOCK_MONOTONIC, &stop);
        double taken = 1e9 * (stop.tv_sec - start.tv_sec) + (stop.tv_nsec - start.tv_nsec);
        if (round) printf("%.0f\n", taken / (n_cells / width));
    }
    return count != 4;
}
