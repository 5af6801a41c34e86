// One request to a model that was exported with fast.export("churn").
//
//	go run predict.go
package main

// #cgo CFLAGS: -I${SRCDIR}/churn
// #cgo LDFLAGS: -L${SRCDIR}/churn -lchurn -Wl,-rpath,${SRCDIR}/churn
// #include <stdlib.h>
// #include "churn.h"
import "C"

import (
	"fmt"
	"log"
	"unsafe"
)

func main() {
	context := C.churn_open() // A context serves one goroutine at a time.
	defer C.churn_close(context)

	var request []C.churn_value
	for name, cell := range map[string]any{"age": 41.0, "job": "clerk", "income": nil} {
		value := C.churn_value{name: C.CString(name), _type: C.CHURN_NULL}
		defer C.free(unsafe.Pointer(value.name))
		switch cell := cell.(type) {
		case float64:
			value._type, value.number = C.CHURN_NUMBER, C.double(cell)
		case string:
			value._type, value.text, value.length = C.CHURN_TEXT, C.CString(cell), -1
			defer C.free(unsafe.Pointer(value.text))
		}
		request = append(request, value)
	}

	var label C.double
	n := C.int64_t(len(request))
	if C.churn_from_values(context, C.CHURN_PREDICT, &request[0], 1, n, &label) != C.CHURN_OK {
		log.Fatal(C.GoString(C.churn_message(context)))
	}
	fmt.Println(C.GoString(C.churn_class_name(C.int64_t(label))))
}
