// Times what the llama-bench of llama.cpp or ik_llama.cpp cannot, or only after minutes of prefill: work that
// starts deep in a context, and several streams. It prints tokens a second.
//   driver -m GGUF -t THREADS -p PROMPT_TOKENS -n STEPS -d DEPTH -npl STREAMS [SETTING VALUE]...
// Settings are spelled as llama-bench spells them, and have its defaults. -kvu 1 is a unified KV cache.
#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <string>
#include <vector>

#include "llama.h"
#ifndef IK_LLAMA_CPP
#include "ggml-cpu.h"
#endif

// Both peers have llama_decode, though llama.cpp has a newer call too.
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

constexpr int kChunkTokens = 32;

void require(bool condition, const std::string& failure) {
    if (condition) return;
    std::fprintf(stderr, "%s\n", failure.c_str());
    std::exit(1);
}

struct Flags {
    std::map<std::string, std::string> unread;

    std::string text(const std::string& name, const std::string& otherwise) {
        const auto flag = unread.extract(name);
        return flag ? flag.mapped() : otherwise;
    }
    int number(const std::string& name, int otherwise) { return std::stoi(text(name, std::to_string(otherwise))); }
    ggml_type kv_type(const std::string& name) {
        const std::string type = text(name, "f16");
#ifdef IK_LLAMA_CPP
        if (type == "q8_KV") return GGML_TYPE_Q8_KV;
#endif
        require(type == "f16" || type == "q8_0", "there is no KV type " + type);
        return type == "f16" ? GGML_TYPE_F16 : GGML_TYPE_Q8_0;
    }
};

llama_context* open_context(Flags& flags, int tokens, int streams, bool copies_chunks) {
    llama_model_params loading = llama_model_default_params();
    llama_context_params settings = llama_context_default_params();
    settings.n_ctx = tokens;
    settings.n_seq_max = streams + copies_chunks;
    settings.n_threads = settings.n_threads_batch = flags.number("-t", 1);
    settings.n_ubatch = flags.number("-ub", 512);
    settings.type_k = flags.kv_type("-ctk");
    settings.type_v = flags.kv_type("-ctv");
#ifdef IK_LLAMA_CPP
    loading.repack_tensors = flags.number("-rtr", 0);
    loading.merge_qkv = flags.number("-mqkv", 0);
    loading.merge_up_gate_exps = flags.number("-muge", 0);
    loading.type_k = settings.type_k;
    loading.type_v = settings.type_v;
    settings.flash_attn = flags.number("-fa", 1);
    settings.attn_max_batch = 0;
#else
    loading.use_extra_bufts = flags.number("--repack", 1);
    settings.flash_attn_type =
        flags.text("-fa", "on") == "on" ? LLAMA_FLASH_ATTN_TYPE_ENABLED : LLAMA_FLASH_ATTN_TYPE_DISABLED;
    settings.kv_unified = flags.number("-kvu", 0) || copies_chunks;
#endif
    const std::string file = flags.text("-m", "");
    for (const auto& flag : flags.unread) require(false, "there is no flag " + flag.first);
    llama_backend_init();
    llama_model* model = llama_model_load_from_file(file.c_str(), loading);
    llama_context* context = model ? llama_init_from_model(model, settings) : nullptr;
    require(context, "the model did not load");
#ifndef IK_LLAMA_CPP
    ggml_threadpool_params pool = ggml_threadpool_params_default(settings.n_threads);
    llama_attach_threadpool(context, ggml_threadpool_new(&pool), nullptr);
#endif
    return context;
}

// One call, on so many random tokens of each stream, with logits for each stream's last.
void run(llama_context* context, int streams, int position, int tokens) {
    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(context)));
    llama_batch batch = llama_batch_init(streams * tokens, 0, 1);
    batch.n_tokens = streams * tokens;
    for (int row = 0; row < batch.n_tokens; ++row) {
        batch.token[row] = std::rand() % vocabulary;
        batch.pos[row] = position + row % tokens;
        batch.n_seq_id[row] = 1;
        batch.seq_id[row][0] = row / tokens;
        batch.logits[row] = row % tokens == tokens - 1;
    }
    require(!llama_decode(context, batch), "a batch failed");
    llama_synchronize(context);
    llama_batch_free(batch);
}

// Fills `depth` cells of sequence 0 with copies of one computed chunk. Each copy is restored as sequence 1, into
// cells of its own, and then joins sequence 0. The copies share their positions, which is nothing to full
// attention: a later token reads every cell all the same.
void fill(llama_context* context, int depth) {
    require(depth % kChunkTokens == 0, "the depth must be a multiple of " + std::to_string(kChunkTokens));
    run(context, 1, 0, kChunkTokens);
#ifdef IK_LLAMA_CPP
    std::vector<uint8_t> chunk(llama_state_seq_get_size(context, 0, 0));
    llama_state_seq_get_data(context, chunk.data(), chunk.size(), 0, 0);
    for (int filled = kChunkTokens; filled < depth; filled += kChunkTokens) {
        require(llama_state_seq_set_data(context, chunk.data(), chunk.size(), 1, 0), "a chunk was not restored");
        llama_kv_cache_seq_cp(context, 1, 0, -1, -1);
        llama_kv_cache_seq_rm(context, 1, -1, -1);
    }
    const size_t held = llama_state_seq_get_size(context, 0, 0);
#else
    std::vector<uint8_t> chunk(llama_state_seq_get_size(context, 0));
    llama_state_seq_get_data(context, chunk.data(), chunk.size(), 0);
    for (int filled = kChunkTokens; filled < depth; filled += kChunkTokens) {
        require(llama_state_seq_set_data(context, chunk.data(), chunk.size(), 1), "a chunk was not restored");
        llama_memory_seq_cp(llama_get_memory(context), 1, 0, -1, -1);
        llama_memory_seq_rm(llama_get_memory(context), 1, -1, -1);
    }
    const size_t held = llama_state_seq_get_size(context, 0);
#endif
    require(held > 0.95 * chunk.size() * (depth / kChunkTokens), "the copies did not all join the sequence");
}

int main(int count, char** arguments) {
    require(count % 2, "each flag takes a value");
    Flags flags;
    for (int index = 1; index < count; index += 2) flags.unread[arguments[index]] = arguments[index + 1];
    const int prompt = flags.number("-p", 0), steps = flags.number("-n", 0);
    const int depth = flags.number("-d", 0), streams = flags.number("-npl", 1);
    require(!prompt != !steps && (streams == 1 || !(depth || prompt)), "give -p or -n; streams only decode from 0");
    llama_context* context = open_context(flags, streams * (depth + 1 + prompt + steps), streams, depth);
    if (depth) fill(context, depth);
    const int first = depth ? kChunkTokens : 0, most = prompt ? llama_n_batch(context) : 1;
    run(context, streams, first, 1);  // warms up
    const auto started = std::chrono::steady_clock::now();
    for (int done = 0; done < prompt + steps; done += most)
        run(context, streams, first + 1 + done, std::min(most, prompt + steps - done));
    const std::chrono::duration<double> seconds = std::chrono::steady_clock::now() - started;
    std::printf("\n%f\n", streams * (prompt + steps) / seconds.count());
}
