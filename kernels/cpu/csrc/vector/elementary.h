// Exponentials and activation functions on whole vectors.

// Adding this to a small float leaves the nearest integer in the low bits.
constexpr float kRounder = 0x1.8p23f;
constexpr float kLog2e = 1.44269504f;

HALFBYTE_INLINE Floats load_brain_halves(const uint16_t* from) { return Floats(load_shorts(from) << 16); }

// Good to 2e-7. Exactly zero below e^-60, so that masked scores weigh nothing and no denormal arises.
HALFBYTE_INLINE Floats exponential(Floats x) {
    const Ints vanishes = x < splat(-60);
    x = minimum(splat(60), maximum(splat(-60), x));
    const Floats shifted = multiply_add(x, splat(kLog2e), splat(kRounder));
    const Floats power = shifted - kRounder;
    Floats rest = multiply_add(power, splat(-0.693359375f), x);  // ln 2 in two parts
    rest = multiply_add(power, splat(2.12194440e-4f), rest);
    Floats series = splat(1.f / 720);
    UNROLLED_FOR (float term : {1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f})
        series = multiply_add(series, rest, splat(term));
    return Floats((Words(series) + (Words(shifted) << 23)) & ~Words(vanishes));
}

// 2^x for x up to 1, good to 4e-6. It is exactly zero from -60 down, so that masked scores weigh nothing and
// no denormal arises.
HALFBYTE_INLINE Floats power_of_two(Floats x) {
    x = maximum(splat(-60), x);
    const Floats shifted = x + (kRounder + 127), rest = x - (shifted - (kRounder + 127));
    Floats series = splat(0.00958283f);
    UNROLLED_FOR (float term : {0.05590642f, 0.24024099f, 0.69312419f, 1.f})
        series = multiply_add(series, rest, splat(term));
    return multiply_add(series, Floats(Words(shifted) << 23), splat(-0x1p-60f));
}

// The normal distribution function, by formula 7.1.26 of Abramowitz and Stegun.
HALFBYTE_INLINE Floats normal_cdf(Floats x) {
    const Floats z = absolute(x) * 0.70710678f;
    const Floats t = 1.f / multiply_add(z, splat(0.3275911f), splat(1));
    Floats series = splat(1.061405429f);
    UNROLLED_FOR (float term : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f})
        series = multiply_add(series, t, splat(term));
    const Floats tail = series * t * exponential(-z * z) * 0.5f;
    return select(x < splat(0), tail, 1.f - tail);
}

HALFBYTE_INLINE Floats logistic(Floats x) { return 1.f / (1.f + exponential(-x)); }

// cap * tanh(x / cap). tanh u is 1 - 2 / (e^2u + 1).
HALFBYTE_INLINE Floats soft_cap(Floats x, float cap) {
    return cap - 2 * cap / (exponential(x * (2 / cap)) + 1.f);
}

HALFBYTE_INLINE Floats activate(Activation kind, Floats x, float limit = 0) {
    switch (kind) {
        case Activation::relu: return maximum(splat(0), x);
        case Activation::gelu: return x * normal_cdf(x);
        case Activation::gelu_tanh:  // (1 + tanh u) / 2 is the sigmoid of 2u
            return x /
                   (1.f + exponential(x * multiply_add(x * x, splat(-0.07135481627f), splat(-1.59576912f))));
        case Activation::silu: return x / (1.f + exponential(-x));
        case Activation::limited_gate:
            x = minimum(splat(limit), x);
            return x / (1.f + exponential(x * -1.702f));
        case Activation::limited_up: return minimum(splat(limit), maximum(splat(-limit), x)) + 1.f;
        default: return x;
    }
}
