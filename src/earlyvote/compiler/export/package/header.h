/* $name: a model that earlyvote exported. On Linux, link with lib$name.so, which needs only libc and
 * libm. On Windows, link with $name.lib, and put $name.dll beside the program.
 *
 *     ${name}_context *context = ${name}_open();
 *     double label;
 *     if (${name}_from_matrix(context, ${NAME}_PREDICT, row, 1, ${name}_n_columns(), &label))
 *         puts(${name}_message(context));
 *     ${name}_close(context);
 *
 * No value in a request makes the library abort, or read outside the memory that it was given.
 * Pointers must be null or valid, and lengths must be true. All text is UTF-8. */
#ifndef ${NAME}_EARLYVOTE_H
#define ${NAME}_EARLYVOTE_H

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- The model. The texts belong to the library. An index out of range gives NULL, or 0. */

int64_t ${name}_n_columns(void);
/* "" if the model was fitted without names. */
const char *${name}_column_name(int64_t column);
/* "number", "category" (text or a number), "text" (for a vectorizer, up to 1 MiB), "date" (text in
 * the model's format, or else ISO 8601) or "unused". */
const char *${name}_column_type(int64_t column);

/* 0 unless the model is a classifier. With several outputs, their classes follow one another. */
int64_t ${name}_n_classes(void);
const char *${name}_class_name(int64_t index);

/* A number that tells this model from another export, as for a log. It is also in model.json. */
int64_t ${name}_fingerprint(void);

/* The code that runs on this machine: "avx512", "avx2", "plain" or "neon". */
const char *${name}_processor(void);

/* ---- What can be asked for. Each row gets ${name}_width(output) doubles, row after row. */

enum {
    ${NAME}_PREDICT = 0,           /* The index of a class or a band, or else the numbers. */
    ${NAME}_PREDICT_PROBA = 1,     /* The probability of each class, from every member. */
    ${NAME}_DECISION_FUNCTION = 2, /* The margins, or the score behind the bands. */
    ${NAME}_SCORE_SAMPLES = 3,     /* For an isolation forest. */
    ${NAME}_DECIDE = 4,            /* The index of a class, and the number of members asked. */
    ${NAME}_EXPLAIN = 5            /* SHAP values, as described below. */
};
/* 0 if the model does not have this output. */
int64_t ${name}_width(int64_t output);

/* ---- Explanations. They are there if the model was exported with explain=True. Otherwise these
 * functions return 0 or NULL.
 *
 * ${NAME}_EXPLAIN gives exact, path-dependent SHAP values from every tree. There is no background.
 * A row's value for a feature and a score is at out[(row * n_features + feature) * n_scores + score].
 * For each score, the row's values and the base value sum to the score. That is a boosted model's
 * margin, before any link, or a forest's number or probability.
 *
 * A context's first explanation is slower, since it fills tables of up to 64 MB in the context. */

/* The features are the model's columns, in order, and then any that its steps make from several. */
int64_t ${name}_n_features(void);
const char *${name}_feature_name(int64_t feature);
/* Two classes have one score, for the second. Otherwise each class, or each output, has one. */
int64_t ${name}_n_scores(void);
/* The mean of each score over the training data: ${name}_n_scores() doubles. */
const double *${name}_base_values(void);

/* ---- Contexts. Each holds working memory, and serves one thread at a time. */

typedef struct ${name}_context ${name}_context;
/* NULL if there is no memory. No other function allocates any. */
${name}_context *${name}_open(void);
void ${name}_close(${name}_context *context);
/* Why the last request failed, with the row and the column. It is valid until the next request. */
const char *${name}_message(const ${name}_context *context);

/* ---- Requests. Each writes n_rows * ${name}_width(output) doubles to `out`, and returns a status.
 * One bad row fails the whole request. `out` then holds nothing of use, and the context is still
 * good. A request runs on the calling thread, and keeps none of its pointers. */

enum {
    ${NAME}_OK = 0,
    ${NAME}_BAD_ARGUMENT = 1, /* A null pointer, a negative count, or no such output. */
    ${NAME}_BAD_COLUMNS = 2,  /* A column is absent, repeated or unreadable. */
    ${NAME}_BAD_VALUE = 3     /* The model refuses a cell, such as an unknown category. */
};

/* Rows of numbers, one after another, in the order of the columns. NaN is a missing value.
 * An XGBoost or LightGBM model with categories takes no matrix, and returns BAD_COLUMNS. */
int ${name}_from_matrix(${name}_context *context, int output, const double *rows,
    int64_t n_rows, int64_t n_columns, double *out);

enum { ${NAME}_NULL = 0, ${NAME}_NUMBER = 1, ${NAME}_TEXT = 2 };
typedef struct {
    const char *name; /* The column's. A row without names has its values in the columns' order. */
    int64_t type;     /* One of the three above. */
    double number;
    const char *text;
    int64_t length;   /* Of the text, in bytes, or -1 if it ends with a zero byte. */
} ${name}_value;

/* Rows of `n_values` each. Named values may come in any order, and other names are ignored. */
int ${name}_from_values(${name}_context *context, int output, const ${name}_value *values,
    int64_t n_rows, int64_t n_values, double *out);

/* A record batch, by Arrow's C data interface. Columns are found by name. They may hold numbers,
 * booleans, text, dates or timestamps, with or without a dictionary. The batch is not released.
 * `out` has room for `most_rows` rows, and a longer batch is a BAD_ARGUMENT. */
struct ArrowSchema;
struct ArrowArray;
int ${name}_from_arrow(${name}_context *context, int output, const struct ArrowSchema *schema,
    const struct ArrowArray *batch, int64_t most_rows, double *out);

#ifdef __cplusplus
}
#endif
#endif
