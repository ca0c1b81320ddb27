import numpy as np


def tokens(corpus, split):
    stream = corpus.stream(split)
    return stream.read(np.array([0]), len(stream))[0]


def texts(corpus, split):
    ids, starts = tokens(corpus, split), corpus.stream(split).document_starts()
    tokenizer = corpus.tokenizer()
    assert all(ids[start - 1] == tokenizer.end_of_text for start in starts[1:])
    return [tokenizer.decode(part) for part in np.split(ids, starts[1:])]


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder


def documents(corpus):
    return sorted(texts(corpus, "train") + texts(corpus, "val"))


def stored_files(folder):
    return {name: folder.read(name) for name, _ in folder.walk() if not name.startswith(".preparing")}
