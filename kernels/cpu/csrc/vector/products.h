// The products of quantized weights, and what they build on, in that order.

#include "elementary.h"
#include "rows.h"
#include "unpack.h"
#include "codes.h"
#include "table_inputs.h"
#include "table_weights.h"
#include "table_products.h"
