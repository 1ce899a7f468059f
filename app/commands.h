/* The commands. Each returns the program's exit status, or exits itself on a failure. */
#pragma once

#include "options.h"

int run_command(const options *flags);
int chat_command(const options *flags);
int serve_command(const options *flags);
int logits_command(const options *flags);
int tokenize_command(const options *flags);
int inspect_command(const options *flags);
int perplexity_command(const options *flags);
int battery_command(const options *flags);
int bench_command(const options *flags);
int bench_kernels_command(const options *flags);
int bench_speculation_command(const options *flags);
int selftest_command(const options *flags);
int devices_command(const options *flags);
