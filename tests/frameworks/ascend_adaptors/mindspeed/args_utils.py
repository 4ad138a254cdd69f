parsed = None


def get_full_args():
    return parsed
