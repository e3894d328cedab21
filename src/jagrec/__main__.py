from jagrec.cli import main, process


def run() -> None:
    process.own()
    main()


if __name__ == "__main__":
    run()
