def parity(completion_ids, wanted):
    pairs = zip(completion_ids, wanted, strict=True)
    return [sum(token % 2 == odd for token in ids) for ids, odd in pairs]
