#include "attention.h"
#include "packing.h"
#include "product.h"
#include "rows.h"
