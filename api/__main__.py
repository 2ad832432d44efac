from heddle.api.cli import main

main()
