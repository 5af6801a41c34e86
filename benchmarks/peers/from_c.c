/* Times one request after another from C, on one thread. Prints a line of the rows' class indices,
 * and then a line with the mean nanoseconds for each of five rounds.
 * Usage: from_c LIBRARY ROWS N_COLUMNS N_SCORES, where ROWS is a file of comma-separated cells.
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
static double numbers[MOST_CELLS];
static union { double wide[1024]; float narrow[1024]; } out;
static int width, n_scores;

/* The class with the highest score. A single score is compared with the cut. */
#define LEADER(scores, count, cut) ({ \
    int leader = count == 1 && scores[0] > cut; \
    for (int at = 1; at < count; at++) leader = scores[at] > scores[leader] ? at : leader; \
    leader; })

#if defined(EARLYVOTE)
#include "model.h"
static model_context *context;
static void prepare(const char *path) { context = model_open(); }
static int predict(int first) {
#ifdef NAMED
    model_value values[MOST_COLUMNS];
    for (int at = 0; at < width; at++) {
        const char *text = texts[first + at];
        values[at] = (model_value){names[at], text ? MODEL_TEXT : MODEL_NUMBER, numbers[first + at], text, -1};
    }
    int status = model_from_values(context, MODEL_PREDICT, values, 1, width, out.wide);
#else
    int status = model_from_matrix(context, MODEL_PREDICT, numbers + first, 1, width, out.wide);
#endif
    if (status) fputs(model_message(context), stderr), exit(1);
    return out.wide[0];
}

#elif defined(LLEAVES)
static void (*run)(const double *, double *, int, int);
static void prepare(const char *path) { run = dlsym(dlopen(path, RTLD_NOW), "forest_root"); }
static int predict(int first) {
    memset(&out, 0, 8 * n_scores);
    return run(numbers + first, out.wide, 0, 1), LEADER(out.wide, n_scores, 0);
}

#elif defined(TL2CGEN)
static void (*run)(void *, int, void *); /* It overwrites its row with bin numbers. */
static int is_narrow;
static void prepare(const char *path) {
    void *library = dlopen(path, RTLD_NOW);
    run = dlsym(library, "predict");
    is_narrow = !strcmp(((const char *(*)(void))dlsym(library, "get_threshold_type"))(), "float32");
}
static int predict(int first) {
    float narrow[MOST_COLUMNS];
    double wide[MOST_COLUMNS];
    memset(&out, 0, 8 * n_scores);
    if (!is_narrow) return run(memcpy(wide, numbers + first, 8 * width), 1, &out), LEADER(out.wide, n_scores, 0);
    for (int at = 0; at < width; at++) narrow[at] = numbers[first + at];
    return run(narrow, 1, &out), LEADER(out.narrow, n_scores, 0);
}

#elif defined(TIMBER)
static int (*run)(const float *, float *, void *);
static void *context;
static void prepare(const char *path) {
    void *library = dlopen(path, RTLD_NOW);
    ((int (*)(void **))dlsym(library, "timber_init"))(&context);
    run = dlsym(library, "timber_infer_single");
}
static int predict(int first) {
    float row[MOST_COLUMNS];
    for (int at = 0; at < width; at++) row[at] = numbers[first + at];
    return run(row, out.narrow, context), LEADER(out.narrow, n_scores, 0.5);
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
static int predict(int first) {
    for (int at = 0; at < width; at++) {
        if (texts[first + at]) TRY(FillStringTensorElement(inputs[at], texts[first + at], 0));
        else *(n_inputs == 1 ? cells[0] + at : cells[at]) = numbers[first + at];
    }
    OrtValue *result = NULL;
    TRY(Run(session, NULL, (const char **)input_names, (const OrtValue **)inputs, n_inputs, (const char **)&label, 1, &result));
    int64_t *found;
    TRY(GetTensorMutableData(result, (void **)&found));
    int answer = *found;
    return api->ReleaseValue(result), answer;
}
#endif

int main(int count, char **given) {
    FILE *file = fopen(given[2], "r");
    char cell[256], *end;
    int n_cells = 0;
    width = atoi(given[3]), n_scores = atoi(given[4]);
#ifdef NAMED
    for (int at = 0; at < width && fscanf(file, "%255[^,\n]%*c", cell) == 1; at++) names[at] = strdup(cell);
#endif
    for (; n_cells < MOST_CELLS && fscanf(file, "%255[^,\n]%*c", cell) == 1; n_cells++) {
        numbers[n_cells] = strtod(cell, &end);
        texts[n_cells] = *end ? strdup(cell) : NULL;
    }
    prepare(given[1]);
    for (int first = 0; first + width <= n_cells; first += width) printf("%d ", predict(first));
    for (int round = 0; round < 5; round++) {
        struct timespec start, stop;
        clock_gettime(CLOCK_MONOTONIC, &start);
        for (int first = 0; first + width <= n_cells; first += width) predict(first);
        clock_gettime(CLOCK_MONOTONIC, &stop);
        double taken = 1e9 * (stop.tv_sec - start.tv_sec) + (stop.tv_nsec - start.tv_nsec);
        printf("\n%.0f", taken / (n_cells / width));
    }
    return count != 5;
}
