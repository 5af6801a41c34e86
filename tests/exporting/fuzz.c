/* Usage: fuzz N_REQUESTS. Sends random requests of all three forms, and prints each status's count.
 * Every buffer has an allocation of its exact size, so that valgrind sees any read beyond it. */
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

struct ArrowSchema {
    const char *format, *name, *metadata;
    int64_t flags, n_children;
    struct ArrowSchema **children, *dictionary;
    void *release, *private_data;
};
struct ArrowArray {
    int64_t length, null_count, offset, n_buffers, n_children;
    const void **buffers;
    struct ArrowArray **children, *dictionary;
    void *release, *private_data;
};

#define ANY(list) (list)[draw(sizeof(list) / sizeof *(list))]
static uint64_t state = 88172645463325252u;
static void *held[1 << 16];
static int n_held, is_wild; /* A request that is not wild is mostly valid, and reaches the trees. */

static uint64_t bits(void) { return state ^= state << 13, state ^= state >> 7, state ^= state << 17; }
static int64_t draw(int64_t count) { return (bits() >> 11) % count; }
static int rarely(void) { return is_wild && draw(12) == 0; }

static void *noise(size_t size) {
    unsigned char *memory = held[n_held++] = malloc(size);
    for (size_t at = 0; at < size; at++) memory[at] = draw(3) ? draw(4) : bits();
    return memory;
}
static void *copy(const void *source, size_t size) { return memcpy(noise(size), source, size); }

static double number(void) {
    double odd[] = {NAN, INFINITY, -INFINITY, -0.0, 1e308, -1e39, 5e-324, 0x1p53, -0x1p63, 0x1p31};
    union { uint64_t word; double number; } any = {bits()};
    return rarely() ? ANY(odd) : rarely() ? any.number : 1 + draw(4);
}

static const char *text_for(const char *type) {
    const char *dates[] = {"2024-02-29", "1969-12-31 23:59:59.5", "2001-01-01T00:00"};
    const char *odd[] = {"", "\xff\xfe", "2024-01-31T10:00+01:", "2024-13-", "9999-12-31T23:59:59.999999Z",
        "a\xce\xa3\xf0\x9f", "\xce\xa3.\xcc\x81", "\xf7\xbf\xbf\xbf", " \xe2\x80", "-1e", "+.e-99999", "1234567890123456789.5", "1/2/"};
    const char *notes[] = {"the CARD, Stra\xc3\x9f" "e", "\xef\xb7\xba\xef\xb7\xba \xce\x9f\xce\xa3", "internationalisation", "x"};
    const char *pays[] = {"12.5", " -3e2 ", "N/A"};
    if (!strcmp(type, "text") || !strcmp(type, "number")) return rarely() ? ANY(odd) : *type == 't' ? ANY(notes) : ANY(pays);
    const char *jobs[] = {"clerk", "cook", "a rather long job title"};
    return rarely() ? ANY(odd) : strcmp(type, "date") ? ANY(jobs) : ANY(dates);
}

static int holds_text(int column) {
    const char *name = model_column_name(column);
    return (!strcmp(name, "job") || !strcmp(name, "when") || !strcmp(name, "note") || !strcmp(name, "pay")) != rarely();
}

static const char *name_of(int column) {
    const char *name = rarely() ? text_for("") : model_column_name(column);
    return rarely() || !*model_column_name(0) ? NULL : copy(name, strlen(name) + 1);
}

static model_value value(int column) {
    const char *text = text_for(model_column_type(column));
    int64_t length = rarely() ? draw(strlen(text) + 1) : draw(2) ? -1 : (int64_t)strlen(text);
    int64_t type = rarely() ? draw(7) - 2 : holds_text(column) ? MODEL_TEXT : MODEL_NUMBER;
    text = rarely() ? NULL : copy(text, length < 0 ? strlen(text) + 1 : (size_t)length);
    return (model_value){name_of(column), type, number(), text, length};
}

static void arrow_column(int column, int64_t n, struct ArrowSchema *schema, struct ArrowArray *array, int depth) {
    struct { const char *format; int size; } kinds[] = {
        {"c", 1}, {"S", 2}, {"i", 4}, {"L", 8}, {"l", 8}, {"f", 4}, {"g", 8}, {"b", 1}, {"n", 0}, {"vu", 16},
        {"U", 8}, {"u", 4}, {"tdD", 4}, {"tsn:UTC", 8}, {"tss:", 8}, {"tsu", 0}, {"", 0}, {"+l", 0}, {"e", 2}};
    int kind = is_wild && draw(3) == 0 ? draw(19) : holds_text(column) ? 9 + draw(3) : 6, size = kinds[kind].size;
    int64_t offset = draw(3), total = offset + n, n_letters = 0, is_text = kind == 10 || kind == 11;
    char *cells = noise((total + is_text) * size), *letters = noise(32 * total);
    for (int64_t at = 0; at <= total; at++) {
        int64_t start = at < total && rarely() ? (int32_t)bits() >> draw(32) : n_letters;
        if (is_text) memcpy(cells + at * size, &start, size);
        if (at == total) break;
        if (kind == 6) ((double *)cells)[at] = number();
        const char *text = text_for(model_column_type(column));
        int32_t view[] = {strlen(text), 0, rarely() ? draw(5) - 2 : 0, rarely() ? (int32_t)bits() : n_letters};
        if (view[0] <= 12) memcpy(view + 1, text, view[0]);
        if (kind == 9 && !rarely()) memcpy(cells + 16 * at, view, 16);
        memcpy(letters + n_letters, text, strlen(text));
        n_letters += strlen(text);
    }
    const void *buffers[] = {
        rarely() ? noise((total + 7) / 8) : NULL, rarely() ? NULL : cells, copy(letters, n_letters), copy(&n_letters, 8)};
    int64_t n_buffers = rarely() ? draw(3) : kind == 9 ? 4 : 2 + is_text;
    const char *format = copy(kinds[kind].format, strlen(kinds[kind].format) + 1);
    *schema = (struct ArrowSchema){rarely() ? NULL : format, name_of(column), .release = schema};
    *array = (struct ArrowArray){n, -1, offset, n_buffers, 0, copy(buffers, 8 * n_buffers), .release = array};
    if (kind < 5 && depth < 2 && draw(2)) {
        schema->dictionary = noise(sizeof *schema), array->dictionary = noise(sizeof *array);
        arrow_column(column, draw(2) ? draw(4) : draw(300), schema->dictionary, array->dictionary, depth + 1);
    }
}

static int request(model_context *context) {
    int64_t sizes[] = {0, 1, 1, 1, 2, 5, 17, 70, 600}, n = is_wild ? draw(4) : ANY(sizes);
    int64_t n_columns = model_n_columns(), width = rarely() ? draw(n_columns + 2) : n_columns;
    int output = rarely() ? draw(9) - 2 : model_width(MODEL_DECIDE) ? draw(2) * (draw(2) ? 1 : 4) : 0;
    if (model_width(MODEL_EXPLAIN) && draw(4) == 0) output = MODEL_EXPLAIN;
    double *out = rarely() ? NULL : noise(8 * n * model_width(output));
    int64_t count = rarely() ? -1 - (int64_t)(bits() >> 1) : n, form = draw(3);
    if (form == 0) {
        double *rows = noise(8 * n * width);
        for (int64_t at = 0; at < n * width; at++) rows[at] = number();
        return model_from_matrix(context, output, rarely() ? NULL : rows, count, width, out);
    }
    if (form == 1) {
        model_value *values = noise(sizeof *values * n * width);
        for (int64_t at = 0; at < n * width; at++) values[at] = value(at % width % n_columns);
        return model_from_values(context, output, rarely() ? NULL : values, count, width, out);
    }
    const void *no_nulls = NULL;
    struct ArrowSchema schema = {"+s", "", NULL, 0, width, noise(8 * width), NULL, &schema, NULL};
    struct ArrowArray batch = {n, 0, draw(2), 1, width, &no_nulls, noise(8 * width), NULL, &batch, NULL};
    for (int column = 0; column < width; column++) {
        schema.children[column] = noise(sizeof schema), batch.children[column] = noise(sizeof batch);
        int64_t length = rarely() ? draw(n + 1) : n + batch.offset;
        arrow_column(column % n_columns, length, schema.children[column], batch.children[column], 0);
    }
    return model_from_arrow(context, output, rarely() ? NULL : &schema, rarely() ? NULL : &batch, count, out);
}

int main(int count, char **given) {
    model_context *context = model_open();
    int statuses[4] = {0};
    for (int left = atoi(given[count - 1]); left; left--) {
        is_wild = draw(8) != 0;
        int status = request(context);
        if (status < 0 || status > 3 || (status != 0) != (strlen(model_message(context)) > 0)) return 2;
        statuses[status]++;
        while (n_held) free(held[--n_held]);
    }
    model_close(context), model_close(NULL);
    printf("%d %d %d %d\n", statuses[0], statuses[1], statuses[2], statuses[3]);
    if (model_feature_name(model_n_features())) return 3;
    if (model_width(MODEL_EXPLAIN) != model_n_features() * model_n_scores()) return 3;
    return model_column_name(-1) || model_class_name(model_n_classes()) || !request(NULL);
}
