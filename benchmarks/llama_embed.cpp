// Times llama.cpp's library on each line of a file, with no server in between.
//   llama_embed GGUF TEXTS VECTORS THREADS MAX_TOKENS BATCH_TOKENS on|off
// A batch takes texts while they fit in BATCH_TOKENS, and one at least. The last argument is flash attention.
// It writes the vectors as float32, and prints the seconds that a warm pass took on the clock and on the CPU.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <ctime>
#include <fstream>
#include <stdexcept>
#include <string>
#include <vector>

#include "llama.h"

constexpr int kMostSequences = 64, kWarmingTexts = 8;

std::vector<float> embed(llama_context* context, const std::vector<std::string>& texts, int max_tokens,
                         int batch_tokens) {
    const llama_model* model = llama_get_model(context);
    llama_batch_ext* batch = llama_batch_ext_init(context);
    std::vector<float> vectors;
    int sequences = 0, rows = 0;
    const auto run = [&] {
        llama_memory_clear(llama_get_memory(context), false);
        if (llama_process(context, LLAMA_PROCESS_TYPE_DECODE, batch))
            throw std::runtime_error("a batch failed");
        for (int sequence = 0; sequence < sequences; ++sequence) {
            const float* vector = llama_get_embeddings_seq(context, sequence);
            vectors.insert(vectors.end(), vector, vector + llama_model_n_embd_out(model));
        }
        llama_batch_ext_clear(batch);
        sequences = rows = 0;
    };
    for (const std::string& text : texts) {
        std::vector<llama_token> ids(text.size() + 8);
        const int all = llama_tokenize(llama_model_get_vocab(model), text.data(), text.size(), ids.data(),
                                       ids.size(), true, true);
        const int count = std::min(all, max_tokens);
        ids[count - 1] = ids[all - 1];
        if (rows && (rows + count > batch_tokens || sequences == kMostSequences)) run();
        for (llama_pos position = 0; position < count; ++position) {
            const int row = llama_batch_ext_add_token(batch, sequences, ids[position]);
            llama_batch_ext_set_pos(batch, row, &position);
            llama_batch_ext_set_output_embd(batch, row, true);
        }
        ++sequences, rows += count;
    }
    run();
    llama_batch_ext_free(batch);
    return vectors;
}

int main(int, char** arguments) {
    const int max_tokens = std::stoi(arguments[5]), batch_tokens = std::stoi(arguments[6]);
    std::vector<std::string> texts;
    std::ifstream file(arguments[2]);
    for (std::string line; std::getline(file, line);) texts.push_back(line);

    llama_backend_init();
    llama_model* model = llama_model_load_from_file(arguments[1], llama_model_default_params());
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = settings.n_batch = settings.n_ubatch = std::max(max_tokens, batch_tokens);
    settings.n_threads = settings.n_threads_batch = std::stoi(arguments[4]);
    settings.n_seq_max = kMostSequences;
    settings.embeddings = settings.kv_unified = true;
    settings.flash_attn_type =
        arguments[7] == std::string("on") ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    llama_context* context = model ? llama_init_from_model(model, settings) : nullptr;
    if (!context) return 1;

    embed(context, {texts.begin(), texts.begin() + std::min<size_t>(kWarmingTexts, texts.size())}, max_tokens,
          batch_tokens);
    const auto started = std::chrono::steady_clock::now();
    const std::clock_t ticks = std::clock();
    const std::vector<float> vectors = embed(context, texts, max_tokens, batch_tokens);
    std::printf("%f %f\n", std::chrono::duration<double>(std::chrono::steady_clock::now() - started).count(),
                double(std::clock() - ticks) / CLOCKS_PER_SEC);
    std::ofstream(arguments[3], std::ios::binary)
        .write(reinterpret_cast<const char*>(vectors.data()), vectors.size() * sizeof(float));
}
