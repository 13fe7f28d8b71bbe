from attnc.cli import main

main()
