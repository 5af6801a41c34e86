/* One request to a model that was exported with fast.export("churn").
 *
 *     cc predict.c -I churn -L churn -l churn -Wl,-rpath,"$PWD/churn" -o predict && ./predict
 */
#include <stdio.h>

#include "churn.h"

int main(void) {
    churn_value request[] = {
        {.name = "age", .type = CHURN_NUMBER, .number = 41},
        {.name = "job", .type = CHURN_TEXT, .text = "clerk", .length = -1},
        {.name = "income", .type = CHURN_NULL},
    };
    churn_context *context = churn_open(); /* Open one for each thread, and keep it. */
    double label;
    int status = churn_from_values(context, CHURN_PREDICT, request, 1, 3, &label);
    if (status == CHURN_OK)
        puts(churn_class_name((int64_t)label));
    else
        fprintf(stderr, "%s\n", churn_message(context));
    churn_close(context);
    return status;
}
