/* Usage: llama_logits MODEL.gguf ID...
   Writes llama.cpp's logits after each token, in fp32. Its server gives them only as JSON, a position at a time. */
#include <stdio.h>
#include <stdlib.h>

#include "llama.h"

int main(int argc, char **argv) {
    int count = argc - 2;
    llama_backend_init();
    struct llama_model *model = llama_model_load_from_file(argv[1], llama_model_default_params());
    struct llama_context_params options = llama_context_default_params();
    options.n_threads = options.n_threads_batch = 1;
    options.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    struct llama_context *context = model ? llama_init_from_model(model, options) : NULL;
    if (!context) return 1;
    size_t width = llama_vocab_n_tokens(llama_model_get_vocab(model));
    for (int i = 0; i < count; i++) {
        llama_token id = atoi(argv[2 + i]);
        if (llama_decode(context, llama_batch_get_one(&id, 1))) return 1;
        if (fwrite(llama_get_logits_ith(context, -1), sizeof(float), width, stdout) != width) return 1;
    }
    return 0;
}
