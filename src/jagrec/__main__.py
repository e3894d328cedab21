from jagrec.cli import main

main()
