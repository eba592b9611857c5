/* The loops that decode and encode quantized weights, as part of loops.h. codes.py says the same in NumPy,
   and the gguf package does for ggml's blocks. */

LOOP(unpack)(const char *restrict words, uint8_t *restrict out, Py_ssize_t periods, const Packing *packing) {
    if (packing->splits_bytes) {
        Py_ssize_t count = periods * packing->period * packing->word_size;
        int flip = packing->places[0];
        if (packing->bits == 8) memcpy(out, words, (size_t)count);
        else if (packing->bits == 4 && flip) split_bytes(words, out, count, 4, 4);
        else if (packing->bits == 4) split_bytes(words, out, count, 4, 0);
        else split_bytes(words, out, count, 2, 0);
    }
    else if (packing->word_size == 1) split_words(words, out, periods, packing, 1);
    else if (packing->word_size == 2) split_words(words, out, periods, packing, 2);
    else split_words(words, out, periods, packing, 4);
}

LOOP(look_up)(const uint8_t *restrict codes, const float *restrict table, int size, float *restrict out,
              int count) {
    Py_ssize_t i = 0;
#ifdef HAS_F16C
    if (size == 16) { /* two registers hold the table, and a code's fourth bit chooses one */
        __m256 low = _mm256_loadu_ps(table), high = _mm256_loadu_ps(table + 8);
        for (; i + 8 <= count; i += 8) {
            __m256i eight = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const void *)(codes + i)));
            __m256 is_high = _mm256_castsi256_ps(_mm256_slli_epi32(eight, 28));
            _mm256_storeu_ps(out + i, _mm256_blendv_ps(_mm256_permutevar8x32_ps(low, eight),
                                                       _mm256_permutevar8x32_ps(high, eight), is_high));
        }
    }
#endif
    for (; i < count; i++) out[i] = table[codes[i] & (size - 1)];
}

LOOP(widen_codes)(const Codes *codes, Py_ssize_t at, float *restrict out, int count) {
    const char *restrict source = codes->data + at * codes->size;
    if (codes->table_size) NAMED(look_up)((const uint8_t *)source, codes->table, codes->table_size, out, count);
    else if (codes->format == UNSIGNED_BYTE)
        for (Py_ssize_t i = 0; i < count; i++) out[i] = (uint8_t)source[i];
    else if (codes->format == SIGNED_BYTE)
        for (Py_ssize_t i = 0; i < count; i++) out[i] = (int8_t)source[i];
    else NAMED(widen)(source, codes->format, out, count);
}

/* Scales the columns of one row from `at` on. The row's terms start at the entry `first`. */
LOOP(scale_run)(const float *restrict values, float *restrict out, int count, const Scaling *scaling,
                Py_ssize_t first, Py_ssize_t at) {
    const float *restrict scale = scaling->scale + first, *restrict zero = scaling->zero + first;
    const float *restrict bias = scaling->bias + first;
    Py_ssize_t width = scaling->width, i = 0;
    if (scaling->columns) {
        const Py_ssize_t *restrict groups = scaling->columns + at;
        ALIGNED float z[RUN], s[RUN], b[RUN]; /* gathered apart, so that the arithmetic vectorises */
        for (; i < count; i++) z[i] = zero[groups[i]], s[i] = scale[groups[i]], b[i] = bias[groups[i]];
        for (i = 0; i < count; i++) out[i] = scaled(values[i], z[i], s[i], b[i]);
    } else if (width == 1) {
        for (; i < count; i++) out[i] = scaled(values[i], zero[at + i], scale[at + i], bias[at + i]);
    } else {
        Py_ssize_t group = (scaling->skip + at) / width, end = width - (scaling->skip + at) % width;
        for (; i < count; group++, end += width) {
            float z = zero[group], s = scale[group], b = bias[group];
            Py_ssize_t stop = Py_MIN(end, count);
            for (; i + LANES <= stop; i += LANES) {
                NOT_UNROLLED
                for (Py_ssize_t lane = 0; lane < LANES; lane++) out[i + lane] = scaled(values[i + lane], z, s, b);
            }
            for (; i < stop; i++) out[i] = scaled(values[i], z, s, b);
        }
    }
}

LOOP(decode_blocks)(const uint8_t *restrict block, int type, float *restrict out, Py_ssize_t count) {
    for (; count--; block += BLOCK_TYPES[type].size, out += BLOCK_TYPES[type].values)
        if (type == Q8_0) decode_q8_0(block, out);
        else if (type == Q4_0) decode_q4_0(block, out);
        else if (type == Q4_K) decode_q4_k(block, out, 0);
        else if (type == Q5_K) decode_q4_k(block, out, 1);
        else decode_q6_k(block, out);
}

/* Raises `largest` to the largest magnitude, as float32's bits. Nothing is written unless it is finite. */
LOOP(encode_q8_0)(const float *restrict values, uint8_t *restrict block, int count, int32_t *largest) {
    ALIGNED float inverses[RUN / 32];
    ALIGNED int32_t peaks[RUN / 32];
    ALIGNED uint16_t scales[RUN / 32];
    for (int b = 0; b < count; b++) {
        int32_t peak = 0;
        NOT_UNROLLED
        for (int i = 0; i < 32; i++) peak = Py_MAX(peak, magnitude_of(values[32 * b + i]));
        peaks[b] = peak, *largest = Py_MAX(*largest, peak);
    }
    if (*largest >= INFINITE) return;
    for (int b = 0; b < count; b++) {
        float scale = float_of((uint32_t)peaks[b]) / 127, inverse = 1 / scale;
        inverses[b] = float_of(pick(magnitude_of(inverse) < INFINITE, bits_of(inverse), 0));
        scales[b] = (uint16_t)encode(scale, FORMATS[FLOAT16]);
    }
    for (int b = 0; b < count; b++, values += 32, block += 34) {
        block[0] = scales[b] & 255, block[1] = scales[b] >> 8;
        NOT_UNROLLED
        for (int i = 0; i < 32; i++) { /* doubling is exact, so halves round away from zero */
            float code = values[i] * inverses[b];
            block[2 + i] = (uint8_t)((int32_t)(2 * code) - (int32_t)code);
        }
    }
}
