// Ops on each value alone. A row's last few values take the same vector arithmetic as the rest.

void add_scaled(const float* x, float factor, int count, float* out) {
    for (int i = 0; i < count; i += kLanes)
        store_some(out + i,
                   multiply_add(load_some(x + i, count - i), splat(factor), load_some(out + i, count - i)),
                   count - i);
}

void scale(float factor, float cap, int count, float* out) {
    for (int i = 0; i < count; i += kLanes) {
        const Floats scaled = load_some(out + i, count - i) * factor;
        store_some(out + i, cap != 0 ? soft_cap(scaled, cap) : scaled, count - i);
    }
}

void multiply(const float* by, bool wide, bool sigmoid, int count, float* out) {
    if (!wide) return scale(sigmoid ? logistic(splat(*by))[0] : *by, 0, count, out);
    for (int i = 0; i < count; i += kLanes) {
        const Floats factors = load_some(by + i, count - i);
        store_some(out + i, load_some(out + i, count - i) * (sigmoid ? logistic(factors) : factors),
                   count - i);
    }
}
