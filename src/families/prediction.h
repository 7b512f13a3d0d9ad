/* The two ends of a block that predicts one token further (multi-token prediction). The file holds
 * it as a layer behind the model's last, and a family puts an ordinary layer between these. */
#pragma once

#include "families/builder.h"

/* Leaves norm(x) in the relay. */
void send_hidden(builder *b, value x, norm last, bool output_rows_only);

/* Enters the block, and gives the mix of a token and the hidden state before it. */
value begin_prediction(builder *b);
void end_prediction(builder *b, value x);
