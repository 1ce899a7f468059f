/* Multiplies two tokens by a small Q8_0 matrix, on the device named by the first argument or else on the best one. */
#include <stdio.h>

#include <keepquant.h>

enum { Q8_0 = 8, COLUMNS = 32, ROWS = 3, TOKENS = 2 };

/* As in a GGUF file: an f16 scale, then 32 codes. */
typedef struct {
    uint16_t scale;
    int8_t codes[32];
} block;

int main(int argc, char **argv) {
    block weights[ROWS];
    float input[TOKENS][COLUMNS], output[TOKENS][ROWS];
    for (int column = 0; column < COLUMNS; column++) {
        for (int row = 0; row < ROWS; row++) {
            weights[row].scale = 0x3800; /* 0.5 */
            weights[row].codes[column] = (int8_t)(row + 1);
        }
        input[0][column] = 127;
        input[1][column] = -254;
    }

    kq_device *device = NULL;
    kq_matrix *matrix = NULL;
    const kq_matrix_shape shape = {.type = Q8_0, .columns = COLUMNS, .rows = ROWS};
    const kq_product_args product = {.tokens = TOKENS, .input = input, .output = &output[0][0]};
    const bool done = kq_device_open(argc > 1 ? argv[1] : "auto", 0, &device) == KQ_OK &&
                      kq_matrix_create(device, &shape, weights, sizeof weights, &matrix) == KQ_OK &&
                      kq_matrix_multiply(matrix, &product) == KQ_OK;

    if (!done) fprintf(stderr, "%s\n", kq_last_error());
    for (int token = 0; done && token < TOKENS; token++)
        printf("%g %g %g\n", output[token][0], output[token][1], output[token][2]);
    kq_matrix_free(matrix);
    kq_device_close(device);
    return !done;
}
