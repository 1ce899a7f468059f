"""Running the keepquant program on tiny models, and editing those models' files."""

import json
import subprocess

import numpy as np
from support.checkpoints import read_gguf

import gguf

HYBRID = "qwen35 --layers 2 --attention-interval 2"
IDS = "5,300,17,17,256,90,411,3,77"


def joined(ids):
    return ",".join(map(str, ids))


def write_gguf(writer):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Program:
    def __init__(self, build, folder):
        self.build, self.folder, self.made = build, folder, {}

    def new_path(self):
        path = self.folder / f"{len(list(self.folder.iterdir()))}.bin"
        path.touch()
        return path

    def synth(self, arguments):
        if arguments not in self.made:
            preset, *options = arguments.split()
            command = [self.build / "keepquant-synth", preset, self.folder / f"model{len(self.made)}.gguf", *options]
            self.made[arguments] = subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()
        return self.made[arguments]

    def run(self, *arguments, stdin=b""):
        command = [self.build / "keepquant", *map(str, arguments)]
        return subprocess.run(command, input=stdin, capture_output=True, timeout=120)

    def output(self, *arguments, stdin=b""):
        result = self.run(*arguments, stdin=stdin)
        assert result.returncode == 0, result.stderr
        return result.stdout.decode()

    def json(self, *arguments, stdin=b""):
        return json.loads(self.output(*arguments, stdin=stdin))

    def failure(self, *arguments, status=1):
        """The one message of a command that must fail, and print no result."""
        result = self.run(*arguments)
        message = result.stderr.decode()
        assert (result.returncode, result.stdout, message.count("keepquant: ")) == (status, b"", 1), message
        return message

    def logits(self, model, *flags, ids=IDS):
        path = self.new_path()
        self.output("logits", "-m", model, "--device", "cpu", "--ids", ids, "-o", path, *flags)
        return np.fromfile(path, "<f4").reshape(ids.count(",") + 1, -1)

    def written(self, contents):
        path = self.new_path()
        path.write_bytes(contents)
        return path

    def saved(self, keys, tensors):
        """A new model file. A tensor is (type, array), with a quantized row as its bytes."""
        path = self.new_path()
        writer = gguf.GGUFWriter(path, keys["general.architecture"])
        for key, value in keys.items():
            if not key.startswith(("GGUF.", "general.")) or key.startswith("general.sampling."):
                writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (kind, data) in tensors.items():
            writer.add_tensor(name, data, raw_dtype=kind)
        write_gguf(writer)
        return path

    def edited(self, model, edit, tokenizer=False):
        """A copy after edit(keys, tensors), which gets what `saved` takes."""
        keys, tensors = read_gguf(model)
        tensors = {name: (tensor.tensor_type, np.array(tensor.data)) for name, tensor in tensors.items()}
        edit(keys, tensors)
        return self.saved({k: v for k, v in keys.items() if tokenizer or not k.startswith("tokenizer.")}, tensors)
