// Which rows each expert takes. `route` writes it on the card, and the products read it.
//
// A choice is one row's use of one expert, numbered row * chosen + rank. Each expert has a list of its choices, in any
// order: a result does not depend on its place in a block. A job is a block of rows from one list, and is named by its
// first place in `lists`.
//   counts  the jobs, then the length of each list; all zero before `route` and after `combine`
//   lists   [expert][list_length]
#include "ptx.cuh"

#define DISPATCH_PARAMETERS int *counts, int *jobs, int *lists, int list_length
#define DISPATCH_ARGUMENTS counts, jobs, lists, list_length
