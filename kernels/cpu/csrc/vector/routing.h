// A row's choice of experts.

// The best few of what is offered, best first. Of equals it keeps the first, and it fills up even with NaNs.
struct Best {
    Choice* kept;
    int most, count = 0;

    HALFBYTE_INLINE void offer(int index, float merit) {
        if (count == most && !(merit > kept[most - 1].weight)) return;
        int place = count < most ? count++ : most - 1;
        for (; place > 0 && merit > kept[place - 1].weight; --place) kept[place] = kept[place - 1];
        kept[place] = {index, merit};
    }
};

// `scores` has room for whole vectors.
void score_experts(const Routing& routing, const float* logits, float* scores) {
    const int padded = int(round_up(routing.experts, kLanes));
    std::fill(std::copy_n(logits, routing.experts, scores), scores + padded, kNoPeak);
    if (routing.sigmoid) {
        for (int i = 0; i < padded; i += kLanes) store(scores + i, logistic(load<Floats>(scores + i)));
        return;
    }
    Floats peaks = splat(kNoPeak), sums{};
    for (int i = 0; i < padded; i += kLanes) peaks = maximum(peaks, load<Floats>(scores + i));
    const float peak = reduce_max(peaks);
    for (int i = 0; i < padded; i += kLanes) {
        const Floats weights = exponential(load<Floats>(scores + i) - peak);
        store(scores + i, weights);
        sums += weights;
    }
    scale(1 / reduce_sum(sums), 0, padded, scores);
}

// Leaves the numbers of the best groups in `groups`, ascending.
void choose_groups(const Routing& routing, const float* merits, Choice* groups) {
    const int size = routing.experts / routing.groups;
    Best best{groups, routing.chosen_groups};
    for (int group = 0; group < routing.groups; ++group) {
        Choice two[2] = {};
        Best within{two, 2};
        for (int i = 0; i < size; ++i) within.offer(i, merits[group * size + i]);
        best.offer(group, two[0].weight + two[1].weight);
    }
    for (int end = 1; end < routing.chosen_groups; ++end)
        for (int i = end; i > 0 && groups[i].expert < groups[i - 1].expert; --i)
            std::swap(groups[i], groups[i - 1]);
}

// `scratch` is room for two floats for each expert, in whole panels, and a Choice for each group.
void route(const Routing& routing, const float* logits, Choice* choices, void* scratch) {
    const size_t padded = round_up(routing.experts, kPanel);
    float *scores = static_cast<float*>(scratch), *merits = scores;
    auto* groups = reinterpret_cast<Choice*>(scores + 2 * padded);
    score_experts(routing, logits, scores);
    if (!routing.bias.empty()) {
        merits += padded;
        for (int i = 0; i < routing.experts; ++i) merits[i] = scores[i] + routing.bias[i];
    }
    groups[0].expert = 0;
    if (routing.groups > 1) choose_groups(routing, merits, groups);
    Best best{choices, routing.chosen};
    const int size = routing.experts / routing.groups;
    for (int group = 0; group < routing.chosen_groups; ++group)
        for (int i = groups[group].expert * size, end = i + size; i < end; ++i) best.offer(i, merits[i]);

    float total = 0;
    for (int rank = 0; rank < routing.chosen; ++rank) total += scores[choices[rank].expert];
    const float factor = routing.normalize ? routing.scale / (total + 1e-20f) : routing.scale;
    for (Choice* choice = choices; choice != choices + routing.chosen; ++choice) {
        choice->weight = scores[choice->expert] * factor;
        if (!routing.expert_scales.empty()) choice->weight *= routing.expert_scales[choice->expert];
    }
}
