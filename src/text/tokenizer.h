/* What a tokenizer holds. Nothing changes after it is made, and nothing points into the file. */
#pragma once

#include "text/added.h"
#include "text/merges.h"
#include "text/words.h"

struct kq_tokenizer {
    kq_vocabulary vocabulary;
    kq_merges merges;
    kq_added_tokens added;
    kq_word_splitter words; /* byte-level only */

    kq_token before, after; /* what KQ_TOKENIZE_ADD_SPECIAL adds, or KQ_NO_TOKEN */
    kq_token unknown;       /* for what the vocabulary cannot spell, or KQ_NO_TOKEN to leave that out */
    bool space_prefix;      /* SentencePiece: each stretch of plain text starts with an added space */
    bool *ends_text;        /* by token */
};
