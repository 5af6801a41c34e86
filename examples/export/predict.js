// One request to a model that was exported with fast.export("churn").
//
//     npm install koffi@2 && node predict.js
const koffi = require("koffi");

const library = koffi.load("./churn/libchurn.so");
const [PREDICT, NULL, NUMBER, TEXT] = [0, 0, 1, 2]; // From churn.h.
koffi.struct("value", { name: "str", type: "int64", number: "double", text: "str", length: "int64" });
const fromValues = library.func(
  "int churn_from_values(void *, int, const value *, int64, int64, double *)",
);
const message = library.func("str churn_message(void *)");
const className = library.func("str churn_class_name(int64)");
const context = library.func("void *churn_open()")(); // One for each thread.

function predict(row) {
  const values = Object.entries(row).map(([name, cell]) => {
    if (cell === null) return { name, type: NULL };
    if (typeof cell === "string") return { name, type: TEXT, text: cell, length: -1 };
    return { name, type: NUMBER, number: Number(cell) };
  });
  const label = new Float64Array(1);
  if (fromValues(context, PREDICT, values, 1, values.length, label)) {
    throw new Error(message(context));
  }
  return className(label[0]);
}

console.log(predict({ age: 41, job: "clerk", income: null }));
