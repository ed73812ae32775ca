# forms: local inside front
"""The fork server and the resource tracker both outlive the program by a moment."""

import multiprocessing

if __name__ == "__main__":
    with multiprocessing.get_context("forkserver").Pool(1) as pool:
        print(pool.map(abs, range(-3, 3)))
        try:
            pool.apply(int, ("x",))
        except ValueError as error:
            print(error)
