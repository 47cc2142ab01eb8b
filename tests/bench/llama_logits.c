/* Usage: llama_logits MODEL.gguf THREADS ID...
   Writes llama.cpp's logits after each token, in fp32. Its server gives them only as JSON, a position at a time. */
#include <stdio.h>
#include <stdlib.h>

#include "llama.h"

int main(int argc, char **argv) {
    int count = argc - 3;
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    struct llama_context_params options = llama_context_default_params();
    options.n_threads = options.n_threads_batch = atoi(argv[2]);
    options.n_ctx = options.n_batch = count;
    options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = model ? llama_init_from_model(model, options) : NULL;
    if (!context) return 1;
    size_t width = llama_vocab_n_tokens(llama_model_get_vocab(model));
    struct llama_batch batch = llama_batch_init(count, 0, 1);
    for (int i = 0; i < count; i++) {
        batch.token[i] = atoi(argv[3 + i]), batch.pos[i] = i;
        batch.n_seq_id[i] = batch.logits[i] = 1, batch.seq_id[i][0] = 0;
    }
    batch.n_tokens = count;
    if (llama_decode(context, batch)) return 1;
    for (int i = 0; i < count; i++)
        if (fwrite(llama_get_logits_ith(context, i), sizeof(float), width, stdout) != width) return 1;
    return 0;
}
